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

static void fill_batch(struct dispatcher *dispatcher)
{
	const struct sched_batch *plan = &dispatcher->plan;
	const struct backend_adapter **adapters = dispatcher->row_adapters;
	struct engine_batch *batch = &dispatcher->engine.batch;

	batch->weights = layer_of(plan)->weights;
	batch->n_segments = plan->n_parts;
	for (size_t i = 0; i < plan->n_parts; i++) {
		const struct sched_part *part = &plan->parts[i];
		struct request *request = request_of(part);

		request->state = REQUEST_RUNNING;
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
	request_finish(request, &err);
}

static void finish_part(struct dispatcher *dispatcher, size_t i)
{
	const struct sched_batch *plan = &dispatcher->plan;
	const struct sched_part *part = &plan->parts[i];
	const struct engine_batch *batch = &dispatcher->engine.batch;
	const struct segment *segment = &batch->segments[i];
	struct request *request = request_of(part);

	request->state = REQUEST_QUEUED;
	if (batch->error.code < 0) {
		request_finish(request, &batch->error);
		return;
	}
	/* A request can be late already at the launch, if too many expired at once to fail them all then. */
	if (request->deadline_ns <= dispatcher->launched_ns) {
		request_finish(request, &request_overdue);
		return;
	}
	if (batch->bad_ids[i]) {
		refuse_id(request, part, (size_t)(batch->bad_ids[i] - segment->used_ids), *batch->bad_ids[i]);
		return;
	}

	request->result.compute_ns += batch->compute_ns;
	request->result.batches++;
	request->result.batch_rows = MAX(request->result.batch_rows, plan->rows);
	request->result.batch_clients = MAX(request->result.batch_clients, plan->clients);

	uint32_t rows_done = part->first_row + part->rows;
	if (rows_done == request->whole.rows)
		request_finish(request, NULL);
	else if (request->abort)
		request_finish(request, request->abort);
	else
		request->sink.progress(&request->sink, rows_done);
}

static void launch(uv_idle_t *idle)
{
	struct dispatcher *dispatcher = container_of(idle, struct dispatcher, launch);
	uint64_t now = dispatcher->launched_ns = now_ns(), wake_ns;

	uv_idle_stop(idle);
	timeouts_run(&dispatcher->executor->deadlines, now);
	if (!sched_next(&dispatcher->sched, now, &dispatcher->plan, &wake_ns)) {
		timer_fire_by(&dispatcher->hold, wake_ns);
		return;
	}
	fill_batch(dispatcher);
	count_batch_start(dispatcher, now);
	dispatcher->busy = true;
	dispatcher->progress.begun++;
	engine_start(&dispatcher->engine);
	timer_stop(&dispatcher->hold);
}

/* The launch waits for the loop's next turn, so that requests which are still to be read in this turn can join. */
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
	struct dispatcher *dispatcher = container_of(async, struct dispatcher, engine.done);
	uint64_t now = now_ns();

	engine_collect(&dispatcher->engine);
	dispatcher->progress.ended++;
	sched_finish(&dispatcher->sched, &dispatcher->plan, now);
	count_batch_end(dispatcher, now);
	for (size_t i = 0; i < dispatcher->plan.n_parts; i++)
		finish_part(dispatcher, i);
	count_batch_routing(dispatcher, now);
	watchdog_check_error(dispatcher->executor->watchdog, &dispatcher->engine.batch.error);

	dispatcher->busy = false;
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

int dispatcher_open(struct dispatcher *dispatcher, struct executor *executor, const struct served_device *device,
		    uv_loop_t *loop, struct error *err)
{
	const struct config *config = executor->config;

	*dispatcher = (struct dispatcher){ executor, .engine.batch = { device->context, device->staging } };
	watchdog_watch(executor->watchdog, &dispatcher->progress, "a batch");
	uv_idle_init(loop, &dispatcher->launch);
	sched_init(&dispatcher->sched, config->max_batch_tokens, !config->no_batching);
	dispatcher->row_adapters = calloc(config->max_batch_tokens, sizeof(struct backend_adapter *));
	if (!dispatcher->row_adapters)
		return error_no_memory(err);

	int r = timer_init(&dispatcher->hold, loop, on_hold_over, err);
	return r < 0 ? r : engine_open(&dispatcher->engine, loop, on_done, err);
}

void dispatcher_close(struct dispatcher *dispatcher)
{
	engine_close(&dispatcher->engine);
	timer_close(&dispatcher->hold);
	free(dispatcher->row_adapters);
}
