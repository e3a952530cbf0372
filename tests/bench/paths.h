/* One daemon's experts, and a problem to time on them, directly or through the socket. */
#pragma once

#include "tests/bench/subject.h"

/* A real client computes attention between two layers, and the threads that serve it go to sleep meanwhile. */
#define CLIENT_PAUSE_US 500

enum path {
	PATH_DIRECT,
	PATH_SOCKET,
	N_PATHS
};

struct paths {
	struct subject subject;

	/* This is the problem. Its arrays are in `buffer`. */
	uint32_t layer, rows, live_experts;
	struct moe_buffer *buffer;
	float *x, *y, *weights;
	int32_t *ids;
};

/* Close the subject even if this fails. */
int paths_open(struct paths *paths, struct subject_options options, struct error *err);

/* Moves on to the next layer, and routes that many tokens uniformly. */
void paths_draw(struct paths *paths, uint32_t rows);

struct call_time {
	double seconds;
	double added_seconds; /* This is the part outside the kernels. */
};

/* Sleeps, and then times the problem. */
int paths_run(struct paths *paths, enum path path, unsigned pause_us, struct call_time *ret, struct error *err);
