/* One checkpoint's experts, in a daemon and in this process, and a problem to time on either. */
#pragma once

#include "tests/bench/in_process.h"
#include "tests/bench/subject.h"

/* A real client computes attention between two layers, and the threads that serve it go to sleep meanwhile. */
#define CLIENT_PAUSE_US 500

enum path {
	PATH_IN_PROCESS,
	PATH_SOCKET,
	N_PATHS
};

struct paths {
	struct subject subject;
	struct in_process *local;

	/* This is the problem. Its arrays are in `buffer`. */
	uint32_t layer, rows, live_experts;
	struct moe_buffer *buffer;
	float *x, *y, *weights;
	int32_t *ids;
};

/* Close the paths even if this fails. */
int paths_open(struct paths *paths, struct subject_options options, struct error *err);
void paths_close(struct paths *paths);

/* Moves on to the next layer, and routes that many tokens uniformly. */
void paths_draw(struct paths *paths, uint32_t rows);

/* Sleeps, and then times the problem. */
int paths_run(struct paths *paths, enum path path, unsigned pause_us, double *ret_seconds, struct error *err);
