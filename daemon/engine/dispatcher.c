#include "daemon/engine/dispatcher.h"

#include <stdlib.h>

#include "common/util.h"
#include "daemon/engine/request_metrics.h"
#include "daemon/server.h"

static struct segment slice(struct segment segment, uint32_t first_row, uint32_t rows)
{
	for (int tensor = 0; tensor < N_TENSORS; tensor++) {
		struct view *view = segment_view(&segment, tensor);

		view->address += first_row * view->stride;
	}
	segment.rows = rows;
	return segment;
}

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

static void fill_batch(struct dispatcher *dispatcher)
{
	const struct sched_batch *plan = &dispatcher->plan;
	const struct backend_adapter **adapters = dispatcher->row_adapters;
	struct engine_batch *batch = &dispatcher->batch;

	batch->backend = layer_of(plan)->backend;
	batch->weights = layer_of(plan)->weights;
	batch->n_experts = layer_of(plan)->experts;
	batch->n_segments = plan->n_parts;
	for (size_t i = 0; i < plan->n_parts; i++) {
		const struct sched_part *part = &plan->parts[i];
		struct request *request = request_of(part);

		request->state = REQUEST_RUNNING;
		batch->segments[i] = slice(request->whole, part->first_row, part->rows);
		batch->reports[i] = request->report;
		if (request->n_ranges) {
			list_adapters(adapters, request, part);
			batch->segments[i].adapters = adapters;
			adapters += part->rows;
		}
	}
}

static void refuse_id(struct request *request, const struct sched_part *part, size_t slot, int32_t id)
{
	uint32_t top_k = request->whole.top_k;
	bool saturated = request->whole.ids.dtype == DTYPE_I64 && (id == INT32_MIN || id == INT32_MAX);
	struct error err;

	if (request->whole.op != OP_EXPERTS)
		error_format(&err, -ERANGE, "token_ids[%zu] is outside the vocabulary, which has 0 to %u",
			     part->first_row + slot / top_k, request->layer->vocabulary - 1);
	else
		error_format(&err, -ERANGE,
			     "ids[%zu][%zu] names expert %d%s, but the layer has 0 to %u, and -1 for none",
			     part->first_row + slot / top_k, slot % top_k, id, saturated ? " or beyond" : "",
			     request->layer->experts - 1);
	err.reason = REASON_BAD_ID;
	request_fail(request, &err);
}

static void finish_part(struct dispatcher *dispatcher, size_t i)
{
	const struct sched_batch *plan = &dispatcher->plan;
	const struct sched_part *part = &plan->parts[i];
	const struct engine_batch *batch = &dispatcher->batch;
	const struct segment *segment = &batch->segments[i];
	struct request *request = request_of(part);

	request->state = REQUEST_QUEUED;
	if (batch->error.code < 0) {
		request_fail(request, &batch->error);
		return;
	}
	if (request->deadline_ns <= dispatcher->launched_ns) { /* too many expired at once to fail them all first */
		request_fail(request, &request_overdue);
		return;
	}
	if (batch->bad_ids[i]) {
		refuse_id(request, part, (size_t)(batch->bad_ids[i] - segment->used_ids), *batch->bad_ids[i]);
		return;
	}

	request->compute_ns += batch->compute_ns;
	request->batches++;
	request->batch_rows = MAX(request->batch_rows, plan->rows);
	request->batch_clients = MAX(request->batch_clients, plan->clients);

	uint32_t rows_done = part->first_row + part->rows;
	if (rows_done == request->whole.rows)
		request_complete(request);
	else if (request->abort)
		request_fail(request, request->abort);
	else
		request_report_progress(request, rows_done);
}

static void launch(uv_idle_t *idle)
{
	struct dispatcher *dispatcher = container_of(idle, struct dispatcher, launch);
	uint64_t now = dispatcher->launched_ns = now_ns(), wake_ns;

	uv_idle_stop(idle);
	timeouts_run(&dispatcher->deadlines, now);
	if (!sched_next(&dispatcher->sched, now, &dispatcher->plan, &wake_ns)) {
		timer_fire_by(&dispatcher->hold, wake_ns);
		return;
	}
	fill_batch(dispatcher);
	account_batch_start(dispatcher);
	dispatcher->busy = true;
	dispatcher->server->watchdog.batches.begun++;
	uv_ref((uv_handle_t *)&dispatcher->done);
	engine_start(dispatcher->engine, &dispatcher->batch);
	timer_stop(&dispatcher->hold);
}

/* Not at once: requests that the loop has yet to read in this turn should join the batch. */
static void launch_soon(struct dispatcher *dispatcher)
{
	if (!dispatcher->busy)
		uv_idle_start(&dispatcher->launch, launch);
}

static void on_hold_over(struct timer *timer)
{
	launch_soon(container_of(timer, struct dispatcher, hold));
}

static void on_done(uv_async_t *async)
{
	struct dispatcher *dispatcher = container_of(async, struct dispatcher, done);
	uint64_t now = now_ns();

	engine_collect(dispatcher->engine);
	dispatcher->server->watchdog.batches.ended++;
	sched_finish(&dispatcher->sched, &dispatcher->plan, now);
	account_batch_end(dispatcher, now);
	for (size_t i = 0; i < dispatcher->plan.n_parts; i++)
		finish_part(dispatcher, i);
	account_routing(dispatcher, now_ns());
	server_check_device(dispatcher->server, &dispatcher->batch.error);

	dispatcher->busy = false;
	uv_unref((uv_handle_t *)async);
	launch_soon(dispatcher);
}

/* On the engine's thread. */
static void signal_done(void *async)
{
	uv_async_send(async);
}

void dispatcher_add(struct dispatcher *dispatcher, struct request *request)
{
	request->state = REQUEST_QUEUED;
	request->job = (struct sched_job){
		.queue = &request->layer->queue,
		.client = &request->connection->sched,
		.rows = request->whole.rows,
		.top_k = request->whole.top_k,
		.route_only = request->whole.op == OP_ROUTE,
		.priority = request->priority,
		.deadline_ns = request->deadline_ns,
	};
	sched_add(&dispatcher->sched, &request->job, now_ns());
	launch_soon(dispatcher);
}

void dispatcher_add_model(struct dispatcher *dispatcher, struct model *model)
{
	bool time_sliced = true;

	for (size_t i = 0; i < model->n_layers; i++)
		time_sliced &= model->layers[i].backend->time_sliced;
	sched_add_model(&dispatcher->sched, &model->lane, time_sliced);
	for (struct layer *layer = model->layers; layer < model->layers + model->n_layers; layer++) {
		double slot_flop = 2.0 * (double)layer->meter.footprint.routed.weights / layer->experts;
		struct cost_shape shape = { layer->experts, layer->top_k, layer->backend->knee, slot_flop };

		sched_add_queue(&model->lane, &layer->queue, shape, layer->weights->max_slots);
	}
}

int dispatcher_init(struct dispatcher *dispatcher, struct server *server, struct error *err)
{
	dispatcher->server = server;
	sched_init(&dispatcher->sched, server->config->max_batch_tokens, !server->config->no_batching);
	dispatcher->row_adapters = calloc(server->config->max_batch_tokens, sizeof(struct backend_adapter *));
	if (!dispatcher->row_adapters)
		return error_no_memory(err);

	int r = uv_idle_init(&server->loop, &dispatcher->launch);
	if (r == 0)
		r = uv_async_init(&server->loop, &dispatcher->done, on_done);
	if (r < 0)
		return error_set(err, r, "cannot set up the dispatcher: %s", uv_strerror(r));
	uv_unref((uv_handle_t *)&dispatcher->done);
	r = timeouts_init(&dispatcher->deadlines, &server->loop, err);
	if (r == 0)
		r = timer_init(&dispatcher->hold, &server->loop, on_hold_over, err);
	return r < 0 ? r : engine_create(signal_done, &dispatcher->done, &dispatcher->engine, err);
}

void dispatcher_destroy(struct dispatcher *dispatcher)
{
	engine_destroy(dispatcher->engine);
	timer_close(&dispatcher->hold);
	timeouts_close(&dispatcher->deadlines);
	free(dispatcher->row_adapters);
}
