/* Runs the jobs that change what is served, one at a time, on libuv's thread pool. Between jobs it frees the weights
 * that have gone out of use. */
#pragma once

#include <uv.h>

#include "daemon/catalog/admin_job.h"

struct admin_queue;

/* The queue calls these on the event loop, so that the rest of the daemon can follow the catalog. */
struct admin_listener {
	void (*model_added)(struct admin_queue *queue, struct model *model);
	void (*model_removed)(struct admin_queue *queue, struct model *model); /* before its weights are freed */
	void (*weights_freed)(struct admin_queue *queue);

	/* The job has been committed, unless there is a failure. Its client has not been answered yet. */
	void (*job_ended)(struct admin_queue *queue, struct admin_job *job, const struct error *failure);
};

struct admin_queue {
	const struct config *config;
	struct devices *devices;
	const struct admin_listener *listener;
	struct catalog catalog; /* nothing but the queue changes its lists */

	struct admin_jobs waiting;
	struct admin_jobs unloads; /* have been committed, and are answered once their weights are freed */
	uv_idle_t turn;

	uv_work_t work;
	bool busy;
	struct admin_job *running; /* NULL while weights are being freed */
	struct weight_set freeing;
	struct occupancy freeing_bytes[MAX_DEVICES];
};

void admin_queue_init(struct admin_queue *queue, uv_loop_t *loop, const struct config *config, struct devices *devices,
		      const struct admin_listener *listener);

/* Frees all weights. The loop must have ended. */
void admin_queue_destroy(struct admin_queue *queue);

/* If this fails, the request's answer() is not called. */
int admin_queue_add(struct admin_queue *queue, const struct admin_request *request, struct error *err);

/* Cancels the client's job with that id. An id of 0 selects all of the client's jobs, and a NULL client every job. The
 * reason must last until they have ended. */
void admin_queue_cancel(struct admin_queue *queue, const void *client, uint64_t id, const struct error *reason);
