/* The worker thread. It runs one batch at a time, through its layer's back end. */
#pragma once

#include "daemon/engine/staging.h"
#include "daemon/telemetry/routing.h"

struct engine_batch {
	struct context *context;
	struct staging *staging; /* This is NULL if the device reaches clients' buffers itself. */
	const struct backend_layer *weights;
	size_t n_segments;
	struct segment segments[BATCH_MAX_SEGMENTS];
	segment_buffers buffers[BATCH_MAX_SEGMENTS];
	struct routing_tally *reports[BATCH_MAX_SEGMENTS]; /* added to, where a segment's request wants one */

	/* Set by the engine. */
	struct error error; /* of the whole batch; its code is 0 if the batch ran */
	uint64_t compute_ns;
	const int32_t *bad_ids[BATCH_MAX_SEGMENTS]; /* the first of a segment's used_ids outside the layer, or NULL */
};

struct engine;

/* `done` is called on the engine's thread after each batch. */
int engine_create(void (*done)(void *context), void *context, struct engine **ret, struct error *err);

/* The engine is idle. */
void engine_destroy(struct engine *engine);

/* The engine is idle, and the batch is its own until it calls `done`. */
void engine_start(struct engine *engine, struct engine_batch *batch);

/* After `done`: makes the batch's results visible to the calling thread. */
void engine_collect(struct engine *engine);
