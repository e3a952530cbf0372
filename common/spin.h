/* Bounded polling before a sleep.
 *
 * Waking a thread on an idle core takes from a few to tens of microseconds, and a request wakes four. Polling avoids
 * that, but it wastes the core when the wait is long, and it yields a whole time slice when another program wants the
 * core. So each place that waits keeps an account, and polls only while that has paid.
 *
 * A poller yields, so it costs little while a batch has its core, and it runs the moment that the batch ends. */
#pragma once

#include <sched.h>
#include <stdbool.h>

#include "common/budget.h"

#define SPIN_LIMIT_NS (200 * NS_PER_US)	   /* The most processor time that one wait may spend on polling. */
#define SPIN_LONGEST_NS NS_PER_MS	   /* The longest that it may poll, which is less than a time slice. */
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
	const uint64_t start = now_ns();
	uint64_t passed_ns = 0, spent_ns = 0;
	bool done;

	if (!spin_begin(spin, start))
		return false;

	const uint64_t spent_before = thread_ns();
	while (!(done = ready(context)) && spent_ns < SPIN_LIMIT_NS && passed_ns < SPIN_LONGEST_NS) {
		sched_yield(); /* The thread that is being waited for may need this very core. */
		passed_ns = now_ns() - start;
		spent_ns = passed_ns < SPIN_LIMIT_NS ? passed_ns : thread_ns() - spent_before;
	}
	spin_end(spin, passed_ns < SPIN_LONGEST_NS ? spent_ns : passed_ns);
	return done;
}
