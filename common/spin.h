/* Bounded polling before a sleep.
 *
 * Waking a thread on an idle core takes from a few to tens of microseconds, and a request wakes four. Polling avoids
 * that, but it wastes the core when the wait is long, and it yields a whole time slice when another program wants the
 * core. So each place that waits keeps an account, and polls only while that has paid. */
#pragma once

#include <sched.h>
#include <stdbool.h>

#include "common/util.h"

#define SPIN_LIMIT_NS (200 * NS_PER_US)	   /* The longest that one wait may poll. */
#define SPIN_SAVING_NS (20 * NS_PER_US)	   /* Credit for a wait that ends within the limit. */
#define SPIN_MAX_CREDIT_NS (2 * NS_PER_MS) /* Cap on credit, so that a few long waits end the polling. */
/* Credit also grows by 1 ns in this many, so that polling is tried again after it has stopped paying. */
#define SPIN_TRIAL_SHARE 256

/* The account of one place that waits. It starts zeroed, and belongs to one thread at a time. */
struct spin {
	int64_t credit_ns;
	uint64_t credited_ns;
};

/* Returns whether to poll for a wait that starts now. */
static inline bool spin_begin(struct spin *spin, uint64_t now)
{
	int64_t trial_ns = (int64_t)((now - spin->credited_ns) / SPIN_TRIAL_SHARE);

	spin->credit_ns = MIN(spin->credit_ns + trial_ns, (int64_t)SPIN_MAX_CREDIT_NS);
	spin->credited_ns = now;
	return spin->credit_ns > 0;
}

static inline void spin_end(struct spin *spin, uint64_t spent_ns)
{
	spin->credit_ns += spent_ns < SPIN_LIMIT_NS ? (int64_t)SPIN_SAVING_NS : -(int64_t)spent_ns;
}

/* Polls ready() for a limited time. Returns true as soon as it does, or false if the caller should sleep instead. */
static inline bool spin_until(struct spin *spin, bool (*ready)(void *context), void *context)
{
	uint64_t start = now_ns();
	bool done;

	if (!spin_begin(spin, start))
		return false;
	while (!(done = ready(context)) && now_ns() - start < SPIN_LIMIT_NS)
		sched_yield(); /* The thread that is being waited for may need this very core. */
	spin_end(spin, now_ns() - start);
	return done;
}
