#include "daemon/engine/dispatcher.h"

#include <stdlib.h>

#include "common/util.h"
#include "daemon/engine/request_metrics.h"

static void list_adapters(const struct backend_adapter **out, const struct request *request,
			  const struct sched_part *part)
{
	const struct adapter_range *range = request->ranges, *end = range + request->n_ranges;

	for (uint32_t row = part->first_row; row - part->first_row < part->rows; row++) {
		while (range < end && range->first_row + range->rows <= row)
			range++;
		*out++ = range < end && range->first_row <= row ? range->part : NULL;
	}
}

static void fill_batch(struct dispatch *dispatch)
{
	const struct sched_batch *plan = &dispatch->plan;
	const struct backend_adapter **adapters = dispatch->row_adapters;
	struct engine_batch *batch = &dispatch->engine.batch;

	batch->weights = layer_of(plan)->weights;
	batch->n_segments = plan->n_parts;
	for (size_t i = 0; i < plan->n_parts; i++) {
		const struct sched_part *part = &plan->parts[i];
		struct request *request = request_of(part);

		request->state = REQUEST_RUNNING;
		request->running_parts++;
		batch->segments[i] = segment_slice(request->whole, part->first_row, part->rows);
		for (int tensor = 0; tensor < N_TENSORS; tensor++)
			batch->buffers[i][tensor] = request->buffers[tensor] ? &request->buffers[tensor]->memory : NULL;
		batch->reports[i] = request->result.routing;
		if (request->n_ranges) {
			list_adapters(adapters, request, part);
			batch->segments[i].adapters = adapters;
			adapters += part->rows;
		}
	}
}

static void refuse_id(struct request *request, const struct sched_part *part, size_t slot, int32_t id)
{
	const uint32_t top_k = request->whole.top_k;
	struct error err;

	segment_refuse_id(&request->whole, &request->layer->weights->sizes, part->first_row + slot / top_k,
			  slot % top_k, id, &err);
	request_fail(request, &err);
}

static void finish_part(struct dispatch *dispatch, size_t i)
{
	const struct sched_batch *plan = &dispatch->plan;
	const struct sched_part *part = &plan->parts[i];
	const struct engine_batch *batch = &dispatch->engine.batch;
	const struct segment *segment = &batch->segments[i];
	struct request *request = request_of(part);

	if (--request->running_parts == 0)
		request->state = REQUEST_QUEUED;
	if (request->failure.code < 0 || batch->error.code < 0) {
		request_fail(request, &batch->error);
		return;
	}
	/* A request can be late already at the launch, if too many expired at once to fail them all then. */
	if (request->deadline_ns <= dispatch->launched_ns) {
		request_fail(request, &request_overdue);
		return;
	}
	if (batch->bad_ids[i]) {
		refuse_id(request, part, (size_t)(batch->bad_ids[i] - segment->used_ids), *batch->bad_ids[i]);
		return;
	}

	request->result.compute_ns += dispatch->compute_ns;
	request->result.batches++;
	request->result.batch_rows = MAX(request->result.batch_rows, plan->rows);
	request->result.batch_clients = MAX(request->result.batch_clients, plan->clients);

	uint32_t rows_done = part->first_row + part->rows;
	if (rows_done == request->whole.rows)
		request_finish(request, NULL);
	else if (request->abort && request->state != REQUEST_RUNNING)
		request_finish(request, request->abort);
	else
		request->sink.progress(&request->sink, rows_done);
}

static void launch(uv_idle_t *idle);

/* The launch waits for the loop's next turn, so that requests which are still to be read in this turn can join. */
static void launch_soon(struct dispatcher *dispatcher)
{
	if (!dispatcher->running ||
	    (dispatcher->n_dispatches > 1 && !dispatcher->queued && dispatcher->sched.waiting_jobs))
		uv_idle_start(&dispatcher->launch, launch);
}

/* `dispatch` may be NULL. */
static void set_running(struct dispatcher *dispatcher, struct dispatch *dispatch, uint64_t now)
{
	dispatcher->running = dispatch;
	if (dispatch) {
		count_batch_start(dispatcher->executor->stats, dispatch, now);
		uv_ref((uv_handle_t *)&dispatcher->done);
	} else {
		uv_unref((uv_handle_t *)&dispatcher->done);
	}
}

/* An idle device always gets the first engine, whose thread is the likelier to be awake. */
static void launch(uv_idle_t *idle)
{
	struct dispatcher *dispatcher = container_of(idle, struct dispatcher, launch);
	const struct dispatch *running = dispatcher->running;
	struct dispatch *next = &dispatcher->dispatches[running && running == dispatcher->dispatches];
	uint64_t now = now_ns(), wake_ns;

	uv_idle_stop(idle);
	timeouts_run(&dispatcher->executor->deadlines, now);
	if (!(running ? sched_next_ahead(&dispatcher->sched, &running->plan, now, &next->plan, &wake_ns)
		      : sched_next(&dispatcher->sched, now, &next->plan, &wake_ns))) {
		timer_fire_by(&dispatcher->hold, wake_ns);
		return;
	}
	next->launched_ns = now;
	fill_batch(next);
	if (running)
		dispatcher->queued = next;
	else
		set_running(dispatcher, next, now);
	dispatcher->progress.begun++;
	engine_start(&next->engine);
	timer_stop(&dispatcher->hold);
	launch_soon(dispatcher);
}

static void on_hold_over(struct timer *timer)
{
	launch_soon(container_of(timer, struct dispatcher, hold));
}

static void finish_running(struct dispatcher *dispatcher)
{
	struct dispatch *dispatch = dispatcher->running;
	const struct engine_batch *batch = &dispatch->engine.batch;
	const uint64_t now = now_ns(), began_ns = MAX(batch->began_ns, dispatcher->last_ended_ns);

	dispatcher->last_ended_ns = MAX(began_ns + 1, batch->ended_ns);
	dispatch->compute_ns = dispatcher->last_ended_ns - began_ns;
	dispatcher->progress.ended++;
	sched_finish(&dispatcher->sched, &dispatch->plan, now);
	count_batch_end(dispatcher->executor->stats, dispatch, now);
	set_running(dispatcher, dispatcher->queued, now);
	dispatcher->queued = NULL;
	for (size_t i = 0; i < dispatch->plan.n_parts; i++)
		finish_part(dispatch, i);
	count_batch_routing(dispatch, now);
	watchdog_check_error(dispatcher->executor->watchdog, &batch->error);
}

/* Batches are answered in order, even if the second engine's thread wakes first. */
static void on_done(uv_async_t *async)
{
	struct dispatcher *dispatcher = container_of(async, struct dispatcher, done);

	while (dispatcher->running && engine_collect(&dispatcher->running->engine))
		finish_running(dispatcher);
	launch_soon(dispatcher);
}

void dispatcher_add(struct dispatcher *dispatcher, struct request *request)
{
	request->state = REQUEST_QUEUED;
	request->job = (struct sched_job){
		.queue = &request->layer->queue,
		.client = &request->requester->sched[request->layer->device],
		.rows = request->whole.rows,
		.top_k = request->whole.top_k,
		.route_only = !op_table[request->whole.op].runs_experts,
		.priority = request->priority,
		.deadline_ns = request->deadline_ns,
	};
	sched_add(&dispatcher->sched, &request->job, now_ns());
	launch_soon(dispatcher);
}

/* A device with staging has room for the rows of only one batch. */
static int open_engines(struct dispatcher *dispatcher, const struct served_device *device, struct error *err)
{
	const size_t n = device->context->twin && !device->staging ? 2 : 1;

	dispatcher->dispatches = calloc(n, sizeof *dispatcher->dispatches);

	int r = dispatcher->dispatches ? 0 : error_no_memory(err);
	for (size_t i = 0; r == 0 && i < n; i++) {
		struct dispatch *dispatch = &dispatcher->dispatches[dispatcher->n_dispatches++];

		dispatch->engine.batch.context = i == 0 ? device->context : device->context->twin;
		dispatch->engine.batch.staging = device->staging;
		dispatch->row_adapters = calloc(dispatcher->sched.max_rows, sizeof(struct backend_adapter *));
		r = dispatch->row_adapters ? engine_open(&dispatch->engine, &dispatcher->order, &dispatcher->done, err)
					   : error_no_memory(err);
	}
	return r;
}

int dispatcher_open(struct dispatcher *dispatcher, struct executor *executor, const struct served_device *device,
		    uv_loop_t *loop, struct error *err)
{
	const struct config *config = executor->config;

	*dispatcher = (struct dispatcher){ executor, .order = ENGINE_ORDER_INIT };
	watchdog_watch(executor->watchdog, &dispatcher->progress, "a batch");
	uv_idle_init(loop, &dispatcher->launch);
	sched_init(&dispatcher->sched, config->max_batch_tokens, !config->no_batching);

	int r = uv_async_init(loop, &dispatcher->done, on_done);
	if (r < 0)
		return error_set(err, r, "cannot set up the engine: %s", uv_strerror(r));
	uv_unref((uv_handle_t *)&dispatcher->done);
	r = timer_init(&dispatcher->hold, loop, on_hold_over, err);
	return r < 0 ? r : open_engines(dispatcher, device, err);
}

void dispatcher_close(struct dispatcher *dispatcher)
{
	for (size_t i = 0; i < dispatcher->n_dispatches; i++) {
		engine_close(&dispatcher->dispatches[i].engine);
		free(dispatcher->dispatches[i].row_adapters);
	}
	free(dispatcher->dispatches);
	timer_close(&dispatcher->hold);
}
