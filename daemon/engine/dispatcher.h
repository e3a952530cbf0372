/* A dispatcher feeds one device. Whenever the device is idle, it asks the device's scheduler for a batch, and when the
 * batch has run, it answers the requests in it. A GPU has a second engine, which queues a batch behind the running one.
 */
#pragma once

#include "daemon/engine/engine.h"
#include "daemon/engine/request.h"

/* A dispatch is an engine, and what the event loop knows of the batch that this has or last had. */
struct dispatch {
	struct engine engine;
	struct sched_batch plan;
	const struct backend_adapter **row_adapters; /* the segments' `adapters` point into this array */
	uint64_t launched_ns;
	uint64_t running_ns;	 /* The batch has had the device since then. */
	double running_share_ns; /* The reading of stats->share_clock_ns at that time. */
	uint64_t compute_ns;	 /* The engine's time, less its wait for the batch before. */
};

struct dispatcher {
	struct executor *executor;
	struct sched sched;
	uv_idle_t launch;  /* Handle that starts a batch; active while an engine is idle and work may be waiting. */
	struct timer hold; /* Timer that ends a wait that the scheduler asked for. */
	uv_async_t done;   /* Signals the end of a batch, and keeps the loop alive while one runs. */
	struct progress progress;

	struct dispatch *dispatches;
	size_t n_dispatches;
	struct engine_order order;
	struct dispatch *running, *queued; /* Each is NULL if there is no such batch. */
	uint64_t last_ended_ns;
};

/* Call dispatcher_close() whatever the result. */
int dispatcher_open(struct dispatcher *dispatcher, struct executor *executor, const struct served_device *device,
		    uv_loop_t *loop, struct error *err);
void dispatcher_close(struct dispatcher *dispatcher);

/* Queues a request that has at least one row, and whose input is ready. */
void dispatcher_add(struct dispatcher *dispatcher, struct request *request);
