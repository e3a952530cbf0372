/* An engine is the thread that runs one device's batches, one at a time. */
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
	struct routing_tally *reports[BATCH_MAX_SEGMENTS]; /* The engine adds to those that are not NULL. */

	/* The engine sets these. */
	struct error error; /* Its code is 0 if the batch ran. */
	uint64_t compute_ns;
	const int32_t *bad_ids[BATCH_MAX_SEGMENTS]; /* Each is its segment's first id outside the layer, or NULL. */
};

struct engine;

/* `done` is called on the engine's thread after each batch. */
int engine_create(void (*done)(void *context), void *context, struct engine **ret, struct error *err);

/* The engine must be idle. */
void engine_destroy(struct engine *engine);

/* The engine must be idle. The batch belongs to it until it calls `done`. */
void engine_start(struct engine *engine, struct engine_batch *batch);

/* Call this after `done`, to make the batch's results visible to the calling thread. */
void engine_collect(struct engine *engine);
