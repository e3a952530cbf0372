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

/* The meters in which a client's work on a model counts. The list ends with NULL. */
struct meters {
	struct meter *items[4];
	uint64_t *outcomes;
};

/* The model is looked up by name, since a reload may have replaced the one that a request ran on. `own` may be NULL. */
static struct meters meters_of(struct requester *requester, const struct model *own)
{
	struct stats *stats = requester->executor->stats;
	struct model *model = own ? models_find(&stats->catalog->models, own->entry.source.name) : NULL;

	return (struct meters){ { &requester->meter, &stats->meter, model ? &model->meter : NULL },
				model ? model->outcomes : stats->outcomes_without_model };
}

static void count_work(struct requester *requester, const struct layer *layer, const struct batch_outline *outline,
		       const struct work *share, uint64_t now)
{
	const struct meters meters = meters_of(requester, layer->model);

	for (struct meter *const *meter = meters.items; *meter; meter++)
		meter_add_work(*meter, outline, share, now);
}

static void count_experts(struct requester *requester, const struct layer *layer, const struct segment *segment)
{
	expert_counts_add(&requester->expert_counts, requester->executor->catalog, layer, segment);
}

void count_request_outcome(const struct request *request, int code, uint64_t now)
{
	const struct meters meters = meters_of(request->requester, request->model);

	meters.outcomes[outcome_of(code)]++;
	for (struct meter *const *meter = meters.items; *meter; meter++)
		if (code == 0)
			meter_add_success(*meter, request->result.queue_ns, request->result.compute_ns, now);
		else
			meter_add_failure(*meter, now);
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

void count_batch_start(struct stats *stats, struct dispatch *dispatch, uint64_t now)
{
	for (size_t i = 0; i < dispatch->plan.n_parts; i++)
		own_meter(request_of(&dispatch->plan.parts[i]))->running++;
	stats->meter.running += dispatch->plan.n_parts;
	dispatch->running_ns = now;
	dispatch->running_share_ns = advance_share_clock(stats, now);
	stats->busy_devices++;
}

void count_batch_end(struct stats *stats, const struct dispatch *dispatch, uint64_t now)
{
	const struct sched_batch *plan = &dispatch->plan;
	const struct engine_batch *batch = &dispatch->engine.batch;
	const double own_ns = advance_share_clock(stats, now) - dispatch->running_share_ns;
	const struct batch_outline outline = { ++stats->last_batch, plan->rows, plan->clients };
	const bool has_run = batch->error.code == 0;
	struct work shares[BATCH_MAX_SEGMENTS];

	stats->busy_devices--;
	stats->meter.running -= plan->n_parts;
	if (has_run)
		layer_meter_divide(&layer_of(plan)->meter, batch->segments, plan->n_parts, dispatch->compute_ns,
				   shares);
	for (size_t i = 0; i < plan->n_parts; i++) {
		struct requester *requester = request_of(&plan->parts[i])->requester;

		requester->meter.running--;
		if (!has_run)
			continue;
		shares[i].wall_ns = shares[i].busy_ns * own_ns / (double)MAX(now - dispatch->running_ns, 1);
		count_work(requester, layer_of(plan), &outline, &shares[i], now);
		if (!batch->bad_ids[i])
			count_experts(requester, layer_of(plan), &batch->segments[i]);
	}
}

void count_batch_routing(const struct dispatch *dispatch, uint64_t now)
{
	const struct engine_batch *batch = &dispatch->engine.batch;

	for (size_t i = 0; i < batch->n_segments && batch->error.code == 0; i++)
		if (!batch->bad_ids[i])
			layer_meter_add(&layer_of(&dispatch->plan)->meter, &batch->segments[i], now);
}

void count_direct_batch(struct requester *requester, struct layer *layer, const struct segment *segment,
			uint64_t compute_ns, uint64_t now)
{
	struct stats *stats = requester->executor->stats;
	const struct batch_outline outline = { ++stats->last_batch, segment->rows, 1 };
	struct work work;

	layer_meter_divide(&layer->meter, segment, 1, compute_ns, &work);
	work.wall_ns = work.busy_ns;
	count_work(requester, layer, &outline, &work, now);
	count_experts(requester, layer, segment);
	layer_meter_add(&layer->meter, segment, now);
}

void count_direct_call(struct requester *requester, const struct model *model, const struct layer *layer,
		       struct direct_call call, uint64_t now)
{
	const struct meters meters = meters_of(requester, model);

	meters.outcomes[outcome_of(0)]++;
	for (struct meter *const *meter = meters.items; *meter; meter++)
		meter_add_direct(*meter, call.compute_ns, now);
	path_client_add_call(&requester->path, &layer->queue.shape, (double)call.slots, (double)model->n_layers);
}
