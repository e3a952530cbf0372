/* Decides whether clients that can run layers themselves should come through the daemon instead, where their calls
 * merge. That depends on their pauses, threads and caches, so it is found by trying both ways. Like the scheduler, this
 * does no I/O and is told the time. docs/internals/direct.md has the policy. */
#pragma once

#include <stdbool.h>
#include <sys/queue.h>

#include "daemon/sched/cost.h"

/* A client starts zeroed. */
struct path_client {
	TAILQ_ENTRY(path_client) link;
	bool has_fewer_threads; /* The daemon has more threads than this client's direct calls get. */
	double work, passes; /* What its calls have done in this window, by either path. A pass visits every layer. */
	double usual_rate;   /* Its work in a second outside trials, or 0 if that is unknown. */
};

struct path_choice {
	TAILQ_HEAD(, path_client) clients; /* The caller adds and removes them. */
	bool merge;			   /* This is the decision. */

	uint64_t window_start_ns;
	bool on_trial;
	bool settling;	   /* The path has just changed, so this window does not count. */
	int windows_left;  /* The next trial comes after so many. This is negative while it is overdue. */
	unsigned n_active; /* So many clients made calls in the last window. */
};

void path_choice_init(struct path_choice *choice);

/* Call this often while there are clients. */
void path_choice_update(struct path_choice *choice, uint64_t now);

/* Counts a call of `slots` slots, to a model that has `n_layers` layers. */
void path_client_add_call(struct path_client *client, const struct cost_shape *shape, double slots, double n_layers);
