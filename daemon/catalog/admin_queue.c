#include "daemon/catalog/admin_queue.h"

#include <malloc.h>
#include <stdlib.h>

#include "daemon/engine/executor.h"
#include "daemon/loop/service.h"

static void take_turn(uv_idle_t *idle);

/* The work waits for the loop's next turn: whoever dropped the last reference to a model may still be using it. */
static void turn_soon(struct admin_queue *queue)
{
	if (!queue->busy)
		uv_idle_start(&queue->turn, take_turn);
}

static void on_unused(struct catalog *catalog)
{
	turn_soon(container_of(catalog, struct admin_queue, catalog));
}

/* Frees the job. A NULL failure means success. */
static void answer(struct admin_job *job, const struct error *failure)
{
	if (job->request.answer)
		job->request.answer(&job->request, job->summary, failure);
	admin_job_free(job);
}

/* ---- Freeing weights ---- */

/* This runs on a pool thread. */
static void free_weights(uv_work_t *work)
{
	weight_set_clear(&container_of(work, struct admin_queue, work)->freeing);
	malloc_trim(0);
}

static void on_freed(uv_work_t *work, int status)
{
	struct admin_queue *queue = container_of(work, struct admin_queue, work);

	for (size_t i = 0; i < queue->devices->count; i++) {
		queue->devices->items[i].used.weights -= queue->freeing_bytes[i].weights;
		queue->devices->items[i].used.adapters -= queue->freeing_bytes[i].adapters;
	}
	queue->on_weights_freed(queue);
	for (struct admin_job *job = TAILQ_FIRST(&queue->unloads), *next; job; job = next) {
		next = TAILQ_NEXT(job, link);
		if (job->serial == 0) {
			TAILQ_REMOVE(&queue->unloads, job, link);
			answer(job, NULL);
		}
	}
	queue->busy = false;
	turn_soon(queue);
}

/* Marks the unload that waits for these weights, so that on_freed() answers it. */
static void mark_unload(struct admin_queue *queue, const struct catalog_entry *entry)
{
	struct admin_job *job;

	TAILQ_FOREACH (job, &queue->unloads, link)
		if (job->serial == entry->serial)
			job->serial = 0;
}

static void start_freeing(struct admin_queue *queue, struct weight_set *unused)
{
	struct adapter *adapter;
	struct model *model;

	weight_set_tally(unused, memset(queue->freeing_bytes, 0, sizeof queue->freeing_bytes));
	TAILQ_FOREACH (adapter, &unused->adapters, link)
		mark_unload(queue, &adapter->entry);
	TAILQ_FOREACH (model, &unused->models, link) {
		mark_unload(queue, &model->entry);
		executor_remove_model(queue->executor, model);
	}
	TAILQ_CONCAT(&queue->freeing.adapters, &unused->adapters, link);
	TAILQ_CONCAT(&queue->freeing.models, &unused->models, link);
	uv_queue_work(queue->turn.loop, &queue->work, free_weights, on_freed);
}

/* ---- Jobs ---- */

/* This runs on a pool thread. A checkpoint's headers take far more of the heap than the daemon otherwise needs. */
static void prepare(uv_work_t *work)
{
	struct admin_queue *queue = container_of(work, struct admin_queue, work);
	struct admin_job *job = queue->running;

	job->error.code = admin_job_prepare(job, queue->config, &queue->catalog, &job->error);
	malloc_trim(0);
}

static void commit(struct admin_queue *queue, struct change *change)
{
	struct occupancy added[MAX_DEVICES] = { 0 };
	struct model *model;

	weight_set_tally(&change->load.loaded, added);
	for (size_t i = 0; i < queue->devices->count; i++) {
		queue->devices->items[i].used.weights += added[i].weights;
		queue->devices->items[i].used.adapters += added[i].adapters;
	}
	TAILQ_FOREACH (model, &change->load.loaded.models, link)
		executor_add_model(queue->executor, model);
	change_commit(change, &queue->catalog);
}

/* A job that was cancelled too late to stop it is committed, and answered with success. */
static void on_prepared(uv_work_t *work, int status)
{
	struct admin_queue *queue = container_of(work, struct admin_queue, work);
	struct admin_job *job = queue->running;
	const struct error *failure = job->error.code ? &job->error : NULL;

	if (job->abort && job->error.code == -ECANCELED)
		failure = job->abort;
	queue->running = NULL;
	queue->busy = false;
	turn_soon(queue);
	for (size_t i = 0; i < queue->devices->count; i++)
		queue->devices->items[i].used.scratch = queue->devices->items[i].context->scratch_bytes;
	if (!failure)
		commit(queue, &job->change);
	queue->on_job_ended(queue, job, failure);
	if (!failure && job->request.kind == ADMIN_UNLOAD)
		TAILQ_INSERT_TAIL(&queue->unloads, job, link);
	else
		answer(job, failure);
}

static void take_turn(uv_idle_t *idle)
{
	struct admin_queue *queue = container_of(idle, struct admin_queue, turn);
	struct weight_set *unused = &queue->catalog.unused;
	struct admin_jobs *jobs = TAILQ_EMPTY(&queue->waiting) ? &queue->uploads : &queue->waiting;

	uv_idle_stop(idle);
	if (!TAILQ_EMPTY(&unused->models) || !TAILQ_EMPTY(&unused->adapters)) {
		queue->busy = true;
		start_freeing(queue, unused);
	} else if ((queue->running = TAILQ_FIRST(jobs))) {
		queue->busy = true;
		TAILQ_REMOVE(jobs, queue->running, link);
		load_init(&queue->running->change.load, queue->devices, queue->config);
		if (queue->running->request.kind == ADMIN_RELOAD)
			service_reloading();
		if (queue->running->request.begin)
			queue->running->request.begin(&queue->running->request);
		uv_queue_work(idle->loop, &queue->work, prepare, on_prepared);
	}
}

static bool is_reload_by_signal(const struct admin_request *request)
{
	return request->kind == ADMIN_RELOAD && !request->client;
}

int admin_queue_add(struct admin_queue *queue, const struct admin_request *request, struct error *err)
{
	struct admin_job *job = TAILQ_LAST(&queue->waiting, admin_jobs);

	/* A reload that is still waiting has not read the file yet, so it serves for a second SIGHUP too. */
	if (job && is_reload_by_signal(&job->request) && is_reload_by_signal(request))
		return 0;
	job = calloc(1, sizeof *job);
	if (!job)
		return error_no_memory(err);
	job->request = *request;
	TAILQ_INSERT_TAIL(request->kind == ADMIN_UPLOAD ? &queue->uploads : &queue->waiting, job, link);
	turn_soon(queue);
	return 0;
}

static bool is_selected(const struct admin_job *job, const void *client, uint64_t id)
{
	return !client || (job->request.client == client && (!id || job->request.id == id));
}

static void answer_selected(struct admin_jobs *jobs, const void *client, uint64_t id, const struct error *failure)
{
	for (struct admin_job *job = TAILQ_FIRST(jobs), *next; job; job = next) {
		next = TAILQ_NEXT(job, link);
		if (is_selected(job, client, id)) {
			TAILQ_REMOVE(jobs, job, link);
			answer(job, failure);
		}
	}
}

/* An unload that only waits for its weights to be freed has already happened, so it is answered with success. */
void admin_queue_cancel(struct admin_queue *queue, const void *client, uint64_t id, const struct error *reason)
{
	if (queue->running && is_selected(queue->running, client, id)) {
		queue->running->abort = reason;
		queue->running->change.load.progress.cancelled = true;
	}
	answer_selected(&queue->waiting, client, id, reason);
	answer_selected(&queue->uploads, client, id, reason);
	answer_selected(&queue->unloads, client, id, NULL);
}

void admin_queue_init(struct admin_queue *queue, uv_loop_t *loop)
{
	catalog_init(&queue->catalog, on_unused);
	TAILQ_INIT(&queue->waiting);
	TAILQ_INIT(&queue->uploads);
	TAILQ_INIT(&queue->unloads);
	weight_set_init(&queue->freeing);
	uv_idle_init(loop, &queue->turn);
}

void admin_queue_destroy(struct admin_queue *queue)
{
	queue->busy = true; /* so that no further turn is started */
	while (!TAILQ_EMPTY(&queue->catalog.models))
		catalog_remove_model(&queue->catalog, TAILQ_FIRST(&queue->catalog.models));
	weight_set_clear(&queue->catalog.unused);
}
