#include "daemon/telemetry/documents.h"

/* ---- Usage ---- */

static double ratio(double amount, double per)
{
	return per > 0 ? amount / per : 0;
}

static void add_histogram(json_object *parent, const struct measure_info *measure, const struct histogram *histogram)
{
	json_object *out = json_add(parent, measure->name, json_object_new_object());
	const struct scale *scale = measure->scale;

	json_add_count(out, "count", histogram->count);
	json_add_real(out, "sum", histogram->sum / scale->per_unit);
	json_add_real(out, "p50", histogram_quantile(histogram, scale, 0.5));
	json_add_real(out, "p99", histogram_quantile(histogram, scale, 0.99));
	json_add_real(out, "max", histogram->count ? (double)histogram->max / scale->per_unit : NAN);

	json_object *buckets = json_add(out, "buckets", json_object_new_array());
	for (size_t i = 0; i <= scale->n_bounds; i++) {
		json_object *pair = histogram->buckets[i] ? json_add(buckets, NULL, json_object_new_array()) : NULL;

		if (!pair)
			continue;
		json_add_real(pair, NULL, scale_bound(scale, i));
		json_add_count(pair, NULL, histogram->buckets[i]);
	}
}

static void add_usage(json_object *out, struct usage usage)
{
	const struct histogram *tokens = &usage.histograms[MEASURE_BATCH_TOKENS];
	const struct histogram *clients = &usage.histograms[MEASURE_BATCH_CLIENTS];
	double seconds = (double)usage.elapsed_ns / NS_PER_S, busy_seconds = usage.work.busy_ns / NS_PER_S;

	json_add_real(out, "seconds", seconds);
	json_add_real(out, "busy_seconds", busy_seconds);
	/* A batch counts when it ends, so a long one can bring more time than the period has. */
	json_add_real(out, "busy_share", fmin(ratio(usage.work.wall_ns / NS_PER_S, seconds), 1));
	json_add_count(out, "requests_completed", usage.histograms[MEASURE_REQUEST].count);
	json_add_count(out, "requests_failed", usage.requests_failed);
	json_add_count(out, "requests_direct", usage.requests_direct);
	json_add_count(out, "tokens", usage.work.tokens);
	json_add_real(out, "tokens_per_second", ratio((double)usage.work.tokens, seconds));
	json_add_count(out, "batches", tokens->count);
	json_add_real(out, "tokens_per_batch", ratio(tokens->sum, (double)tokens->count));
	json_add_real(out, "clients_per_batch", ratio(clients->sum, (double)clients->count));
	json_add_real(out, "read_bytes", usage.work.bytes);
	json_add_real(out, "read_bytes_per_busy_second", ratio(usage.work.bytes, busy_seconds));
	json_add_real(out, "flop", usage.work.flop);
	json_add_real(out, "flop_per_busy_second", ratio(usage.work.flop, busy_seconds));
	for (size_t i = 0; i < N_MEASURES; i++)
		add_histogram(out, &measures[i], &usage.histograms[i]);
}

void document_add_meter(json_object *out, const struct meter *meter, uint64_t now)
{
	json_add_count(out, "requests_in_flight", meter->in_flight);
	json_add_count(out, "requests_waiting", meter->in_flight - meter->running);
	json_add_count(out, "requests_running", meter->running);
	add_usage(out, meter_read(meter, PERIOD_ALL, now));
	add_usage(json_add(out, "recent", json_object_new_object()), meter_read(meter, PERIOD_RECENT, now));
}

/* ---- Models ---- */

static void add_routing(json_object *out, const struct routing_tally *tally, double alpha)
{
	struct routing_report report = routing_report(tally, alpha);

	json_add_count(out, "tokens", tally->rows);
	json_add_counts(out, "expert_counts", tally->counts, tally->n_experts);
	json_add_count(out, "most_loaded", report.most_loaded);
	json_add_count(out, "least_loaded", report.least_loaded);
	json_add_real(out, "imbalance", report.imbalance);
	json_add_text(out, "imbalance_level", report.level);
	json_add_real(out, "chance_imbalance", report.chance_imbalance);
	json_add_count(out, "scored_tokens", tally->scored_rows);
	json_add_real(out, "load_balance_loss", report.load_balance_loss);
	json_add_real(out, "z_loss", report.z_loss);
}

static void add_load(json_object *out, const struct layer *layer, const struct stats *stats, uint64_t now)
{
	double alpha = stats->config->load_balance_alpha;

	json_add_count(out, "identity_experts", layer->weights->sizes.identity_experts);
	add_routing(out, layer_meter_read(&layer->meter, PERIOD_ALL, now), alpha);
	add_routing(json_add(out, "recent", json_object_new_object()),
		    layer_meter_read(&layer->meter, PERIOD_RECENT, now), alpha);
}

static void add_shape(json_object *out, const struct layer *layer, const struct stats *stats, uint64_t now)
{
	json_add_count(out, "hidden", layer->weights->sizes.hidden);
	json_add_count(out, "width", layer->weights->sizes.width);
	json_add_count(out, "experts", layer->weights->sizes.experts);
	json_add_count(out, "identity_experts", layer->weights->sizes.identity_experts);
	json_add_count(out, "top_k", layer->weights->sizes.top_k);
	json_add_count(out, "shared_width", layer->weights->sizes.shared_width);
	json_add_text(out, "format", layer->format);
	json_add_text(out, "device", layer->backend->device->name);
	json_add_count(out, "weight_bytes", layer->weights->bytes);
	json_add_hex(out, "fingerprint", layer->fingerprint);
	json_add_hex(out, "identity", layer->identity);
}

static void add_adapters(json_object *entry, const struct model *model)
{
	json_object *adapters = json_add(entry, "adapters", json_object_new_array());
	const struct adapter *adapter;

	TAILQ_FOREACH (adapter, &model->adapters, link) {
		json_object *out = json_add(adapters, NULL, json_object_new_object());

		json_add_text(out, "name", adapter->entry.source.name);
		json_add_count(out, "rank", adapter->rank);
		json_add_count(out, "weight_bytes", adapter->entry.bytes);
		json_add_hex(out, "fingerprint", adapter->fingerprint);
		json_add_hex(out, "identity", adapter->identity);
	}
}

static void add_models(json_object *root, const struct stats *stats, uint64_t now,
		       void (*describe)(json_object *out, const struct layer *layer, const struct stats *stats,
					uint64_t now))
{
	json_object *models = json_add(root, "models", json_object_new_array());
	const struct model *model;

	TAILQ_FOREACH (model, &stats->catalog->models, link) {
		json_object *entry = json_add(models, NULL, json_object_new_object());

		json_add_text(entry, "name", model->entry.source.name);
		json_add_text(entry, "family", model_config_family(model->config));
		json_add_count(entry, "layer_count", model_config_layer_count(model->config));
		add_adapters(entry, model);

		json_object *layers = json_add(entry, "layers", json_object_new_array());
		for (size_t i = 0; i < model->n_layers; i++) {
			json_object *out = json_add(layers, NULL, json_object_new_object());

			json_add_count(out, "layer", model->layers[i].number);
			describe(out, &model->layers[i], stats, now);
		}
	}
}

/* ---- Documents ---- */

static void add_memory(json_object *root, const struct stats *stats)
{
	json_object *list = json_add(root, "memory", json_object_new_array());
	struct memory_uses uses = stats_memory(stats);

	for (const struct memory_use *use = uses.items; use < uses.items + uses.count; use++) {
		json_object *out = json_add(list, NULL, json_object_new_object());

		json_add_text(out, "device", use->device);
		json_add_text(out, "kind", use->kind);
		json_add_count(out, "bytes", use->bytes);
	}
}

static void add_ranks(json_object *root, const struct backend *backend)
{
	json_object *list = json_add(root, "ranks", json_object_new_array());

	for (uint32_t i = 0; i < backend->n_ranks; i++) {
		const struct rank_stats *rank = &backend->ranks[i];
		json_object *out = json_add(list, NULL, json_object_new_object());

		json_add_count(out, "rank", i);
		json_add_count(out, "group", i * backend->n_groups / backend->n_ranks);
		json_add_text(out, "host", rank->host);
		json_add_text(out, "device", rank->device);
		json_add_count(out, "weight_bytes", rank->weight_bytes);
		json_add_count(out, "tokens", rank->rows);
		json_add_count(out, "slots", rank->slots);
		json_add_real(out, "busy_seconds", (double)rank->busy_ns / NS_PER_S);
		json_add_count(out, "transferred_bytes", rank->transferred_bytes);
	}
}

char *stats_document(const struct stats *stats, uint64_t now)
{
	json_object *root = json_start();

	json_add_text(root, "version", MOED_VERSION);
	json_add_text(root, "device", stats_home(stats));
	json_add_count(root, "clients", stats->clients);
	json_add_count(root, "buffers", stats->buffers);
	json_add_count(root, "buffer_bytes", stats->host_buffer_bytes + stats->gpu_buffer_bytes);
	add_memory(root, stats);
	add_ranks(root, stats->devices->items->backend);
	document_add_meter(root, &stats->meter, now);
	add_models(root, stats, now, add_load);
	return json_finish(root);
}

char *models_document(const struct stats *stats)
{
	json_object *root = json_start();

	add_models(root, stats, 0, add_shape);
	return json_finish(root);
}
