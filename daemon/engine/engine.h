/* An engine is the thread that runs one device's batches, one at a time. */
#pragma once

#include <semaphore.h>
#include <uv.h>

#include "daemon/engine/staging.h"
#include "daemon/telemetry/routing.h"

struct engine_batch {
	struct context *context;
	struct staging *staging; /* Copier of the rows; NULL if the device reaches clients' buffers itself. */
	const struct backend_layer *weights;
	size_t n_segments;
	struct segment segments[BATCH_MAX_SEGMENTS];
	segment_buffers buffers[BATCH_MAX_SEGMENTS];
	struct routing_tally *reports[BATCH_MAX_SEGMENTS]; /* Each segment's tally for the engine to add to, or NULL. */

	/* The engine sets these. */
	struct error error; /* Why the batch failed; its code is 0 if the batch ran. */
	uint64_t compute_ns;
	const int32_t *bad_ids[BATCH_MAX_SEGMENTS]; /* Each segment's first id outside the layer, or NULL. */
};

/* An engine starts zeroed, except for its batch's context and staging. */
struct engine {
	struct engine_batch batch; /* The running batch, or else the latest one. */
	bool is_open;		   /* Whether the thread runs. It ends if it is woken while this is false. */
	pthread_t thread;
	sem_t started, finished;
	uv_async_t done; /* Signals the end of a batch, and keeps the loop alive while one runs. */
};

/* on_done() is called on the event loop after each batch, and must first call engine_collect(). */
int engine_open(struct engine *engine, uv_loop_t *loop, uv_async_cb on_done, struct error *err);

/* Stops the thread of an idle engine. An engine that was never opened is accepted too. */
void engine_close(struct engine *engine);

/* Hands the batch to the engine, which must be idle. */
void engine_start(struct engine *engine);

/* Takes the batch back, and makes its results visible to the calling thread. */
void engine_collect(struct engine *engine);
