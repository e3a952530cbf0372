/* An engine is the thread that runs one context's batches, one at a time. */
#pragma once

#include <pthread.h>
#include <semaphore.h>
#include <uv.h>

#include "daemon/engine/staging.h"
#include "daemon/telemetry/routing.h"

/* The engines of one device queue their batches in the order in which they were started. */
struct engine_order {
	pthread_mutex_t lock;
	pthread_cond_t moved_on;
	uint64_t started; /* Only the event loop uses this. */
	uint64_t queued;
};

#define ENGINE_ORDER_INIT ((struct engine_order){ PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER })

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
	uint64_t began_ns, ended_ns;
	const int32_t *bad_ids[BATCH_MAX_SEGMENTS]; /* Each segment's first id outside the layer, or NULL. */
};

/* An engine starts zeroed, except for its batch's context and staging. */
struct engine {
	struct engine_batch batch; /* The running batch, or else the latest one. */
	bool is_open;		   /* Whether the thread runs. It ends if it is woken while this is false. */
	pthread_t thread;
	sem_t started, finished;
	struct engine_order *order;
	uint64_t turn; /* The batch's place in that order. */
	uv_async_t *done;
};

/* The engine signals `done` after each batch. */
int engine_open(struct engine *engine, struct engine_order *order, uv_async_t *done, struct error *err);

/* Stops the thread of an idle engine. An engine that was never opened is accepted too. */
void engine_close(struct engine *engine);

/* Hands the batch to the engine, which must be idle. */
void engine_start(struct engine *engine);

/* Takes the batch back if it has ended, and makes its results visible to the calling thread. */
bool engine_collect(struct engine *engine);
