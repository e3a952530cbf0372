/* Limits some work to a share of all time. After a quiet spell, a burst of it may run without a pause. */
#pragma once

#include "common/util.h"

struct budget {
	double share;
	uint64_t burst_ns;
	uint64_t paid_ns; /* the time at which the work done so far comes to its share; starts at 0 */
};

/* Returns the time from which more work may start. */
static inline uint64_t budget_ready_ns(const struct budget *budget)
{
	uint64_t credit_ns = (uint64_t)((double)budget->burst_ns / budget->share);

	return MAX(budget->paid_ns, credit_ns) - credit_ns;
}

static inline void budget_spend(struct budget *budget, uint64_t work_ns, uint64_t now)
{
	budget->paid_ns = MAX(budget->paid_ns, now) + (uint64_t)((double)work_ns / budget->share);
}

/* The calling thread's time on a processor. Unlike now_ns(), it leaves out time for which the thread was descheduled.
 */
static inline uint64_t thread_ns(void)
{
	return clock_ns(CLOCK_THREAD_CPUTIME_ID);
}
