/* Keeps any number of timeouts behind one timer, ordered by when they are due. Setting one allocates nothing. */
#pragma once

#include <uv/tree.h>

#include "common/util.h"
#include "daemon/loop/timer.h"

/* A timeout starts zeroed, except for `fire`. */
struct timeout {
	void (*fire)(struct timeout *timeout);
	struct timeouts *queue; /* The queue that holds it; NULL unless the timeout is set. */
	uint64_t due_ns;
	RB_ENTRY(timeout) node;
};

struct timeouts {
	RB_HEAD(timeout_tree, timeout) tree;
	struct timer timer;
};

int timeouts_init(struct timeouts *queue, uv_loop_t *loop, struct error *err);

/* A zeroed queue may be closed too. */
void timeouts_close(struct timeouts *queue);

/* Fires the earliest few of the timeouts that are due. The others fire in later iterations of the loop, so that a crowd
 * of timeouts cannot hold it. The timer calls this too. */
void timeouts_run(struct timeouts *queue, uint64_t now);

/* Sets a timeout to fire once, or moves one that is set. With NEVER it only clears it. */
void timeout_set(struct timeout *timeout, struct timeouts *queue, uint64_t due_ns);
void timeout_clear(struct timeout *timeout);

/* Returns how long to pause before polling again for something that has been awaited for `waited_ns`. */
static inline uint64_t poll_pause_ns(uint64_t waited_ns)
{
	return MIN(MAX(waited_ns / 16, 10 * NS_PER_US), 20 * NS_PER_MS);
}
