/* Feeds the devices: asks the scheduler for a batch whenever the engine is idle, and answers its requests afterwards.
 */
#pragma once

#include <uv.h>

#include "daemon/engine/engine.h"
#include "daemon/loop/timeout.h"
#include "daemon/sched/sched.h"

struct model;
struct request;
struct server;

struct dispatcher {
	struct server *server;
	struct sched sched;
	struct engine *engine;

	uv_idle_t launch;	   /* active while the engine is idle and work may wait */
	uv_async_t done;	   /* the engine's thread signals this */
	struct timer hold;	   /* for a scheduler that keeps the device idle */
	struct timeouts deadlines; /* of all requests, whether they wait for an event, are queued or are running */
	bool busy;
	uint64_t launched_ns; /* when the latest batch was chosen */
	struct sched_batch plan;
	struct engine_batch batch;
	const struct backend_adapter **row_adapters; /* what its segments' `adapters` point into */
};

int dispatcher_init(struct dispatcher *dispatcher, struct server *server, struct error *err);
void dispatcher_destroy(struct dispatcher *dispatcher);

/* The model's layers are loaded. */
void dispatcher_add_model(struct dispatcher *dispatcher, struct model *model);

/* The request's input is ready, and it has at least one row. */
void dispatcher_add(struct dispatcher *dispatcher, struct request *request);
