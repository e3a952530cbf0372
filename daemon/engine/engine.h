/* An engine is the thread that runs one device's batches, one at a time. */
#pragma once

#include <semaphore.h>
#include <uv.h>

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

/* It starts zeroed, except for the batch's context and staging. */
struct engine {
	struct engine_batch batch; /* is the running batch, or else the latest one */
	bool is_open;		   /* the thread ends if it is started while this is false */
	pthread_t thread;
	sem_t started, finished;
	uv_async_t done; /* keeps the loop alive while a batch runs */
};

/* on_done() is called on the event loop after each batch, and must first call engine_collect(). */
int engine_open(struct engine *engine, uv_loop_t *loop, uv_async_cb on_done, struct error *err);

/* The engine must be idle. This also accepts one that was never opened. */
void engine_close(struct engine *engine);

/* Hands the batch to the engine, which must be idle. */
void engine_start(struct engine *engine);

/* Takes the batch back, and makes its results visible to the calling thread. */
void engine_collect(struct engine *engine);
