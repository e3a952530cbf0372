#include "daemon/engine/request_metrics.h"

#include "daemon/server.h"

static struct meter *own_meter(const struct request *request)
{
	return &request->connection->meter;
}

static struct meter *whole_meter(const struct request *request)
{
	return &request->connection->server->stats.meter;
}

void account_admission(const struct request *request)
{
	own_meter(request)->in_flight++;
	whole_meter(request)->in_flight++;
}

static void count_outcome(const struct request *request, int code, uint64_t now)
{
	struct meter *meters[] = { own_meter(request), whole_meter(request) };
	struct server *server = request->connection->server;

	/* By name, since the request's own model may have been replaced. */
	struct model *model =
		request->model ? models_find(&server->catalog.models, request->model->entry.source.name) : NULL;
	uint64_t *outcomes = model ? model->outcomes : server->stats.outcomes_without_model;

	outcomes[outcome_of(code)]++;
	for (size_t i = 0; i < ARRAY_SIZE(meters); i++)
		if (code == 0)
			meter_add_success(meters[i], request_queue_ns(request, now), request->compute_ns, now);
		else
			meter_add_failure(meters[i], now);
}

void account_refusal(const struct request *request, int code)
{
	count_outcome(request, code, request->arrived_ns);
}

void account_end(const struct request *request, int code, uint64_t now)
{
	own_meter(request)->in_flight--;
	whole_meter(request)->in_flight--;
	count_outcome(request, code, now);
}

void account_batch_start(const struct dispatcher *dispatcher)
{
	for (size_t i = 0; i < dispatcher->plan.n_parts; i++)
		own_meter(request_of(&dispatcher->plan.parts[i]))->running++;
	dispatcher->server->stats.meter.running = dispatcher->plan.n_parts;
}

void account_batch_end(const struct dispatcher *dispatcher, uint64_t now)
{
	const struct sched_batch *plan = &dispatcher->plan;
	const struct engine_batch *batch = &dispatcher->batch;
	const struct batch_outline outline = { dispatcher->sched.batches, plan->rows, plan->clients };
	struct work shares[BATCH_MAX_SEGMENTS];

	if (batch->error.code == 0)
		layer_meter_divide(&layer_of(plan)->meter, batch->segments, plan->n_parts, batch->compute_ns, shares);
	for (size_t i = 0; i < plan->n_parts; i++) {
		const struct request *request = request_of(&plan->parts[i]);

		own_meter(request)->running = whole_meter(request)->running = 0;
		if (batch->error.code < 0)
			continue;
		meter_add_work(own_meter(request), &outline, &shares[i], now);
		meter_add_work(whole_meter(request), &outline, &shares[i], now);
	}
}

void account_routing(const struct dispatcher *dispatcher, uint64_t now)
{
	const struct engine_batch *batch = &dispatcher->batch;

	for (size_t i = 0; i < batch->n_segments && batch->error.code == 0; i++)
		if (!batch->bad_ids[i])
			layer_meter_add(&layer_of(&dispatcher->plan)->meter, &batch->segments[i], now);
}
