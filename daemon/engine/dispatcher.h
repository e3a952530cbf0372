/* A dispatcher feeds one device. Whenever the device's engine is idle, it asks the device's scheduler for a batch, and
 * when the batch has run, it answers the requests in it. */
#pragma once

#include "daemon/engine/engine.h"
#include "daemon/engine/request.h"

struct dispatcher {
	struct executor *executor;
	struct sched sched;
	struct engine engine;
	uv_idle_t launch;  /* Handle that starts a batch; active while the engine is idle and work may be waiting. */
	struct timer hold; /* Timer that ends a wait that the scheduler asked for. */
	struct progress progress;

	/* These describe the running batch, or else the latest one. */
	bool busy;
	uint64_t launched_ns;
	double launched_share_ns; /* The reading of stats->share_clock_ns at the launch. */
	struct sched_batch plan;
	const struct backend_adapter **row_adapters; /* the segments' `adapters` point into this array */
};

/* Call dispatcher_close() whatever the result. */
int dispatcher_open(struct dispatcher *dispatcher, struct executor *executor, const struct served_device *device,
		    uv_loop_t *loop, struct error *err);
void dispatcher_close(struct dispatcher *dispatcher);

/* Queues a request that has at least one row, and whose input is ready. */
void dispatcher_add(struct dispatcher *dispatcher, struct request *request);
