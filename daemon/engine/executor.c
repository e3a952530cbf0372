#include "daemon/engine/executor.h"

#include <stdlib.h>

#include "daemon/engine/request_metrics.h"

/* A client's events are polled at most once in this time on average, however many of its requests wait. */
#define POLL_SPACING_NS (10 * NS_PER_US)

int executor_open(struct executor *executor, uv_loop_t *loop, const struct devices *devices, struct error *err)
{
	int r = timeouts_init(&executor->deadlines, loop, err);
	if (r == 0)
		r = timeouts_init(&executor->event_polls, loop, err);
	for (size_t i = 0; r == 0 && i < devices->count; i++)
		r = dispatcher_open(&executor->dispatchers[executor->n_dispatchers++], executor, &devices->items[i],
				    loop, err);
	return r;
}

void executor_close(struct executor *executor)
{
	for (size_t i = 0; i < executor->n_dispatchers; i++)
		dispatcher_close(&executor->dispatchers[i]);
	timeouts_close(&executor->event_polls);
	timeouts_close(&executor->deadlines);
}

void executor_add_model(struct executor *executor, struct model *model)
{
	for (struct layer *layer = model->layers; layer < model->layers + model->n_layers; layer++) {
		struct sched_model *lane = &model->lanes[layer->device];
		const struct layer_sizes *sizes = &layer->weights->sizes;
		double slot_flop = 2.0 * (double)layer->meter.footprint.routed.weights / sizes->experts;
		struct cost_shape shape = { sizes->experts, sizes->top_k, layer->backend->knee, slot_flop };

		if (lane->n_layers == 0)
			sched_add_model(&executor->dispatchers[layer->device].sched, lane, layer->backend->time_sliced);
		sched_add_queue(lane, &layer->queue, shape, layer->weights->max_slots);
	}
}

void executor_remove_model(struct executor *executor, struct model *model)
{
	for (size_t i = 0; i < executor->n_dispatchers; i++)
		if (model->lanes[i].n_layers)
			sched_remove_model(&executor->dispatchers[i].sched, &model->lanes[i]);
}

void requester_init(struct requester *requester, struct executor *executor, const struct resource_table *resources)
{
	*requester = (struct requester){ executor, resources };
	TAILQ_INIT(&requester->requests);
	meter_init(&requester->meter, executor->config->recent_ms * NS_PER_MS, now_ns());
	for (size_t i = 0; i < MAX_DEVICES; i++)
		sched_client_init(&requester->sched[i], &requester->pauses);
}

void requester_destroy(struct requester *requester)
{
	for (size_t i = 0; i < MAX_DEVICES; i++)
		sched_client_leave(&requester->sched[i]);
	expert_counts_free(&requester->expert_counts);
}

static void on_deadline(struct timeout *timeout)
{
	request_abort(container_of(timeout, struct request, deadline), &request_overdue);
}

/* The CPU polls the event: if one of the daemon's streams waited for it instead, a stuck client would stall everybody.
 */
static void poll_event(struct timeout *timeout)
{
	struct request *request = container_of(timeout, struct request, event_poll);
	struct requester *requester = request->requester;
	struct executor *executor = requester->executor;
	struct device *device = requester->resources->pool->device;
	uint32_t timeout_ms = executor->config->input_timeout_ms;
	uint64_t now = now_ns(), waited = now - request->arrived_ns;
	struct error err;

	int r = device->ops->event_ready(device, request->event->event, &err);
	if (r == 0 && waited >= timeout_ms * NS_PER_MS)
		r = error_because(&err, -ETIME, REASON_LATE_INPUT,
				  "the input was not ready: its event had not fired after %u ms", timeout_ms);

	if (r < 0) {
		request_finish(request, &err);
		watchdog_check_error(executor->watchdog, &err);
	} else if (r > 0) {
		requester->event_waits--;
		dispatcher_add(request->dispatcher, request);
	} else {
		timeout_set(timeout, &executor->event_polls,
			    now + MAX(poll_pause_ns(waited), requester->event_waits * POLL_SPACING_NS));
	}
}

static void await_event(struct request *request)
{
	request->state = REQUEST_AWAITING_EVENT;
	request->requester->event_waits++;
	request->event_poll.fire = poll_event;
	poll_event(&request->event_poll);
}

static int admit(struct request *request, const struct layer_call *call, struct error *err)
{
	int r = request_resolve(request, call, err);
	if (r < 0)
		return r;
	if (call->report && !(request->result.routing = routing_tally_new(request->layer->weights->sizes.experts)))
		return error_no_memory(err);
	return request->sink.admit(&request->sink, err);
}

int executor_submit(struct requester *requester, const struct layer_call *call, const struct request_sink *sink,
		    struct error *err)
{
	struct executor *executor = requester->executor;
	struct request *request = malloc(sizeof *request);
	if (!request)
		return error_no_memory(err);
	*request = (struct request){ requester, .sink = *sink, .deadline = { on_deadline }, .arrived_ns = now_ns() };

	int r = admit(request, call, err);
	if (r < 0) {
		count_request_outcome(request, r, request->arrived_ns);
		request_free(request, executor->catalog);
		return r;
	}

	request->dispatcher = &executor->dispatchers[request->layer->device];
	TAILQ_INSERT_TAIL(&requester->requests, request, link);
	count_request_start(request);
	timeout_set(&request->deadline, &executor->deadlines, request->deadline_ns);
	if (request->whole.rows == 0)
		request_finish(request, NULL);
	else if (request->event)
		await_event(request);
	else
		dispatcher_add(request->dispatcher, request);
	return 0;
}

int executor_check_prepared(struct requester *requester, const struct layer_call *call, struct error *err)
{
	if (call->ready_event)
		return error_set(err, -EINVAL, "a prepared call takes no event, since its stream gives the order");
	if (call->report)
		return error_set(err, -EINVAL, "a prepared call has no result that could hold a routing report");

	struct request *request = malloc(sizeof *request);
	if (!request)
		return error_no_memory(err);
	*request = (struct request){ requester };

	int r = request_resolve(request, call, err);
	if (r == 0)
		r = segment_check_y_apart(request->whole, &request->layer->weights->sizes, err);
	request_free(request, requester->executor->catalog);
	return r;
}
