/* A budget limits some work to a share of all time. After a quiet spell, a burst of that work may run without a
 * pause. */
#pragma once

#include "common/util.h"

struct budget {
	double share;
	uint64_t burst_ns;
	uint64_t paid_ns; /* Time by which the work done so far is back within its share; starts at 0. */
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

/* Returns the calling thread's CPU time. Unlike now_ns(), it leaves out the time when the thread was not running. */
static inline uint64_t thread_ns(void)
{
	return clock_ns(CLOCK_THREAD_CPUTIME_ID);
}
