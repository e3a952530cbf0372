#include "daemon/engine/request_metrics.h"

static struct meter *own_meter(const struct request *request)
{
	return &request->requester->meter;
}

void count_request_start(const struct request *request)
{
	own_meter(request)->in_flight++;
	request->requester->executor->stats->meter.in_flight++;
}

/* The model is looked up by name, since a reload may have replaced the one that a request ran on. */
static uint64_t *outcomes_of(struct stats *stats, const struct model *own)
{
	struct model *model = own ? models_find(&stats->catalog->models, own->entry.source.name) : NULL;

	return model ? model->outcomes : stats->outcomes_without_model;
}

void count_request_outcome(const struct request *request, int code, uint64_t now)
{
	struct stats *stats = request->requester->executor->stats;
	struct meter *meters[] = { own_meter(request), &stats->meter };

	outcomes_of(stats, request->model)[outcome_of(code)]++;
	for (size_t i = 0; i < ARRAY_SIZE(meters); i++)
		if (code == 0)
			meter_add_success(meters[i], request->result.queue_ns, request->result.compute_ns, now);
		else
			meter_add_failure(meters[i], now);
}

void count_request_end(const struct request *request, int code, uint64_t now)
{
	own_meter(request)->in_flight--;
	request->requester->executor->stats->meter.in_flight--;
	count_request_outcome(request, code, now);
	if (code == 0)
		path_client_add_call(&request->requester->path, &request->layer->queue.shape,
				     (double)request->whole.rows * request->whole.top_k,
				     (double)request->model->n_layers);
}

/* Advances the share clock to the present, and returns its reading. */
static double advance_share_clock(struct stats *stats, uint64_t now)
{
	if (stats->busy_devices)
		stats->share_clock_ns += (double)(now - stats->share_clock_set_ns) / stats->busy_devices;
	stats->share_clock_set_ns = now;
	return stats->share_clock_ns;
}

void count_batch_start(struct dispatcher *dispatcher, uint64_t now)
{
	struct stats *stats = dispatcher->executor->stats;

	for (size_t i = 0; i < dispatcher->plan.n_parts; i++)
		own_meter(request_of(&dispatcher->plan.parts[i]))->running++;
	stats->meter.running += dispatcher->plan.n_parts;
	dispatcher->launched_share_ns = advance_share_clock(stats, now);
	stats->busy_devices++;
}

void count_batch_end(const struct dispatcher *dispatcher, uint64_t now)
{
	const struct sched_batch *plan = &dispatcher->plan;
	const struct engine_batch *batch = &dispatcher->engine.batch;
	struct stats *stats = dispatcher->executor->stats;
	const double own_ns = advance_share_clock(stats, now) - dispatcher->launched_share_ns;
	const struct batch_outline outline = { ++stats->last_batch, plan->rows, plan->clients };
	const bool has_run = batch->error.code == 0;
	struct work shares[BATCH_MAX_SEGMENTS];

	stats->busy_devices--;
	stats->meter.running -= plan->n_parts;
	if (has_run)
		layer_meter_divide(&layer_of(plan)->meter, batch->segments, plan->n_parts, batch->compute_ns, shares);
	for (size_t i = 0; i < plan->n_parts; i++) {
		struct meter *meter = own_meter(request_of(&plan->parts[i]));

		meter->running--;
		if (!has_run)
			continue;
		shares[i].wall_ns = shares[i].busy_ns * own_ns / (double)MAX(now - dispatcher->launched_ns, 1);
		meter_add_work(meter, &outline, &shares[i], now);
		meter_add_work(&stats->meter, &outline, &shares[i], now);
	}
}

void count_batch_routing(const struct dispatcher *dispatcher, uint64_t now)
{
	const struct engine_batch *batch = &dispatcher->engine.batch;

	for (size_t i = 0; i < batch->n_segments && batch->error.code == 0; i++)
		if (!batch->bad_ids[i])
			layer_meter_add(&layer_of(&dispatcher->plan)->meter, &batch->segments[i], now);
}

void count_direct_batch(struct requester *requester, struct layer *layer, const struct segment *segment,
			uint64_t compute_ns, uint64_t now)
{
	struct stats *stats = requester->executor->stats;
	const struct batch_outline outline = { ++stats->last_batch, segment->rows, 1 };
	struct work work;

	layer_meter_divide(&layer->meter, segment, 1, compute_ns, &work);
	work.wall_ns = work.busy_ns;
	meter_add_work(&requester->meter, &outline, &work, now);
	meter_add_work(&stats->meter, &outline, &work, now);
	layer_meter_add(&layer->meter, segment, now);
}

void count_direct_call(struct requester *requester, const struct model *model, const struct layer *layer,
		       struct direct_call call, uint64_t now)
{
	struct stats *stats = requester->executor->stats;

	outcomes_of(stats, model)[outcome_of(0)]++;
	meter_add_direct(&requester->meter, call.compute_ns, now);
	meter_add_direct(&stats->meter, call.compute_ns, now);
	path_client_add_call(&requester->path, &layer->queue.shape, (double)call.slots, (double)model->n_layers);
}
