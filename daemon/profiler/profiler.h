/* Tries tactics in a child process, so that one which faults or hangs cannot harm the daemon. The child is this
 * same program, started afresh: a process that has used CUDA cannot fork. */
#pragma once

#include <limits.h>

#include "checkpoint/checkpoint.h"
#include "kernels/tactic.h"

#define PROFILER_CHILD_FLAG "--run-trials"

struct profiler_job {
	struct trial_order order;
	char folder[PATH_MAX];
	uint32_t layer;
	enum layer_mode mode;
};

/* The child's standard input is a socket. It reads its job there, and answers with these messages. */
struct profiler_message {
	enum tactic tactic;
	struct trial trial;
	struct error error; /* Why the job failed. If its code is not 0, the other fields mean nothing. */
};

struct profiler {
	uint64_t limit_ns; /* Time limit for loading the layer, and then for each tactic. */

	/* This callback is told several times a second what the child is doing, and stops it by failing. */
	int (*tick)(void *context, const char *step, struct error *err);
	void *context;
};

/* Gives a verdict on each tactic of the job. Fails unless TACTIC_MMA_SYNC passes. */
int profiler_run(const struct profiler *profiler, const struct profiler_job *job, struct trial ret[TACTIC_COUNT],
		 struct error *err);

/* This is the main function of a process started with PROFILER_CHILD_FLAG. It returns its exit status. */
int profiler_child(void);
