/* Runs the jobs that change what is served, one at a time, on libuv's thread pool. Between jobs it frees the weights
 * that have gone out of use. */
#pragma once

#include <uv.h>

#include "daemon/catalog/admin_job.h"

struct admin_queue {
	const struct config *config;
	struct devices *devices;
	struct executor *executor; /* is told of each model after it is loaded, and before it is freed */

	/* These are called on the event loop. A job that has ended has been committed, unless there is a failure, and
	 * its client has not been answered yet. */
	void (*on_weights_freed)(struct admin_queue *queue);
	void (*on_job_ended)(struct admin_queue *queue, struct admin_job *job, const struct error *failure);

	struct catalog catalog; /* nothing but the queue changes its lists, except to remove uploads */

	struct admin_jobs waiting, uploads; /* an upload runs only when no other job waits */
	struct admin_jobs unloads;	    /* have been committed, and are answered once their weights are freed */
	uv_idle_t turn;

	uv_work_t work;
	bool busy;
	struct admin_job *running; /* NULL while weights are being freed */
	struct weight_set freeing;
	struct occupancy freeing_bytes[MAX_DEVICES];
};

/* Set the first five fields, and zero the rest, before this call. */
void admin_queue_init(struct admin_queue *queue, uv_loop_t *loop);

/* Frees all weights. The loop must have ended. */
void admin_queue_destroy(struct admin_queue *queue);

/* If this fails, the request's answer() is not called. */
int admin_queue_add(struct admin_queue *queue, const struct admin_request *request, struct error *err);

/* Cancels the client's job with that id. An id of 0 selects all of the client's jobs, and a NULL client every job. The
 * reason must last until they have ended. */
void admin_queue_cancel(struct admin_queue *queue, const void *client, uint64_t id, const struct error *reason);
