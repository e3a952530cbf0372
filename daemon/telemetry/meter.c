#include "daemon/telemetry/meter.h"

const struct measure_info measures[N_MEASURES] = {
	[MEASURE_BATCH_TOKENS] = { "batch_tokens", "Tokens in a batch.", &size_scale },
	[MEASURE_BATCH_CLIENTS] = { "batch_clients", "Clients in a batch.", &size_scale },
	[MEASURE_REQUEST] = { "request_duration_seconds", "From a request's arrival to its result.", &duration_scale },
	[MEASURE_QUEUE] = { "queue_duration_seconds", "The part of a request's time outside batches.",
			    &duration_scale },
	[MEASURE_COMPUTE] = { "compute_duration_seconds", "The part of a request's time in batches.", &duration_scale },
};

void meter_init(struct meter *meter, uint64_t window_ns, uint64_t now)
{
	*meter = (struct meter){ .started_ns = now, .window = window_of(window_ns) };
}

static void add_work(struct work *sum, const struct work *part)
{
	sum->tokens += part->tokens;
	sum->busy_ns += part->busy_ns;
	sum->wall_ns += part->wall_ns;
	sum->bytes += part->bytes;
	sum->flop += part->flop;
}

static void add_usage(struct usage *sum, const struct usage *part)
{
	sum->requests_failed += part->requests_failed;
	sum->requests_direct += part->requests_direct;
	add_work(&sum->work, &part->work);
	for (size_t i = 0; i < N_MEASURES; i++)
		histogram_add(&sum->histograms[i], &part->histograms[i]);
}

static struct usage *present(struct meter *meter, uint64_t now)
{
	bool stale;
	struct usage *slice = &meter->slices[window_enter(&meter->window, now, &stale)];

	if (stale) {
		add_usage(&meter->older, slice);
		*slice = (struct usage){ 0 };
	}
	return slice;
}

static void observe(struct usage *usage, enum measure measure, uint64_t value)
{
	histogram_observe(&usage->histograms[measure], measures[measure].scale, value);
}

void meter_add_work(struct meter *meter, const struct batch_outline *batch, const struct work *share, uint64_t now)
{
	struct usage *usage = present(meter, now);

	add_work(&usage->work, share);
	if (meter->last_batch == batch->number)
		return;
	meter->last_batch = batch->number;
	observe(usage, MEASURE_BATCH_TOKENS, batch->tokens);
	observe(usage, MEASURE_BATCH_CLIENTS, batch->clients);
}

void meter_add_success(struct meter *meter, uint64_t queue_ns, uint64_t compute_ns, uint64_t now)
{
	struct usage *usage = present(meter, now);

	observe(usage, MEASURE_REQUEST, queue_ns + compute_ns);
	observe(usage, MEASURE_QUEUE, queue_ns);
	observe(usage, MEASURE_COMPUTE, compute_ns);
}

void meter_add_direct(struct meter *meter, uint64_t compute_ns, uint64_t now)
{
	meter_add_success(meter, 0, compute_ns, now);
	present(meter, now)->requests_direct++;
}

void meter_add_failure(struct meter *meter, uint64_t now)
{
	present(meter, now)->requests_failed++;
}

struct usage meter_read(const struct meter *meter, enum period period, uint64_t now)
{
	struct usage usage = { .elapsed_ns = now - meter->started_ns };

	if (period == PERIOD_ALL)
		add_usage(&usage, &meter->older);
	else
		usage.elapsed_ns = MIN(usage.elapsed_ns, window_length_ns(&meter->window, now));
	for (size_t i = 0; i < WINDOW_SLICES; i++)
		if (period == PERIOD_ALL || window_covers(&meter->window, i, now))
			add_usage(&usage, &meter->slices[i]);
	return usage;
}
