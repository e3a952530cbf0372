#include "daemon/telemetry/metrics.h"

#include <math.h>
#include <stdlib.h>

/* The labels are given as names and values in turn. */
#define LABELS(...) ((const char *const[]){ __VA_ARGS__, NULL })

struct page {
	FILE *out;
	char metric[64];   /* the next samples belong to this metric */
	const char *model; /* they have this label first, unless it is NULL */
};

static void begin(struct page *page, const char *type, const char *metric, const char *help)
{
	fprintf(page->out, "# HELP moed_%s %s\n# TYPE moed_%s %s\n", metric, help, metric, type);
	snprintf(page->metric, sizeof page->metric, "%s", metric);
}

static void put_quoted(FILE *out, const char *text)
{
	fputc('"', out);
	for (; *text; text++) {
		if (strchr("\\\"\n", *text))
			fputc('\\', out);
		fputc(*text == '\n' ? 'n' : *text, out);
	}
	fputc('"', out);
}

static void put_label(FILE *out, bool is_first, const char *name, const char *value)
{
	fprintf(out, "%c%s=", is_first ? '{' : ',', name);
	put_quoted(out, value);
}

static void sample(struct page *page, const char *suffix, const char *const *labels, double value)
{
	fprintf(page->out, "moed_%s%s", page->metric, suffix);
	if (page->model)
		put_label(page->out, true, "model", page->model);
	for (size_t i = 0; labels && labels[i]; i += 2)
		put_label(page->out, i == 0 && !page->model, labels[i], labels[i + 1]);
	fprintf(page->out, "%s %.16g\n", labels || page->model ? "}" : "", value);
}

static void single(struct page *page, const char *type, const char *metric, const char *help, double value)
{
	begin(page, type, metric, help);
	sample(page, "", NULL, value);
}

static void put_histogram(struct page *page, const struct measure_info *measure, const struct histogram *histogram)
{
	const struct scale *scale = measure->scale;
	uint64_t below = 0;

	for (size_t i = 0; i <= scale->n_bounds; i++) {
		char bound[32] = "+Inf";

		if (i < scale->n_bounds)
			snprintf(bound, sizeof bound, "%g", scale_bound(scale, i));
		below += histogram->buckets[i];
		sample(page, "_bucket", LABELS("le", bound), (double)below);
	}
	sample(page, "_sum", NULL, histogram->sum / scale->per_unit);
	sample(page, "_count", NULL, (double)histogram->count);
}

/* The usage of the whole daemon, or of one model. */
struct usage_of {
	const char *model;
	struct usage usage;
};

static const struct {
	const char *metric, *help;
} usage_counters[] = {
	{ "direct_requests_total", "Requests that clients have run themselves." },
	{ "tokens_total", "Tokens run, counted at each layer." },
	{ "busy_seconds_total", "Time spent running batches, summed over the devices." },
	{ "read_bytes_total", "Weights that batches needed." },
	{ "flop_total", "Arithmetic that batches needed." },
};

static double read_counter(const struct usage *usage, size_t index)
{
	return (double[ARRAY_SIZE(usage_counters)]){ (double)usage->requests_direct, (double)usage->work.tokens,
						     usage->work.busy_ns / NS_PER_S, usage->work.bytes,
						     usage->work.flop }[index];
}

/* The names of the metrics start with `prefix`. */
static void put_usage(struct page *page, const char *prefix, const struct usage_of *list, size_t n)
{
	char metric[sizeof page->metric];

	for (size_t i = 0; i < ARRAY_SIZE(usage_counters); i++) {
		snprintf(metric, sizeof metric, "%s%s", prefix, usage_counters[i].metric);
		begin(page, "counter", metric, usage_counters[i].help);
		for (const struct usage_of *of = list; of < list + n; of++) {
			page->model = of->model;
			sample(page, "", NULL, read_counter(&of->usage, i));
		}
	}
	for (size_t i = 0; i < N_MEASURES; i++) {
		snprintf(metric, sizeof metric, "%s%s", prefix, measures[i].name);
		begin(page, "histogram", metric, measures[i].help);
		for (const struct usage_of *of = list; of < list + n; of++) {
			page->model = of->model;
			put_histogram(page, &measures[i], &of->usage.histograms[i]);
		}
	}
	page->model = NULL;
}

static void put_totals(struct page *page, const struct meter *meter, uint64_t now)
{
	single(page, "gauge", "requests_waiting", "Requests in flight outside the running batches.",
	       (double)(meter->in_flight - meter->running));
	single(page, "gauge", "requests_running", "Requests in the running batches.", (double)meter->running);
	put_usage(page, "", &(struct usage_of){ NULL, meter_read(meter, PERIOD_ALL, now) }, 1);
}

static void put_models(struct page *page, const struct catalog *catalog, uint64_t now)
{
	struct usage_of list[CATALOG_MAX_MODELS];
	const struct model *model;
	size_t n = 0;

	begin(page, "gauge", "model_info", "The models that are served.");
	TAILQ_FOREACH (model, &catalog->models, link) {
		sample(page, "",
		       LABELS("model", model->entry.source.name, "family", model_config_family(model->config)), 1);
		list[n++] = (struct usage_of){ model->entry.source.name, meter_read(&model->meter, PERIOD_ALL, now) };
	}
	begin(page, "gauge", "model_weight_bytes", "Memory that a model's layers take, without its adapters.");
	TAILQ_FOREACH (model, &catalog->models, link)
		sample(page, "", LABELS("model", model->entry.source.name), (double)model->entry.bytes);
	put_usage(page, "model_", list, n);
}

static void put_outcomes(struct page *page, const struct stats *stats)
{
	const struct model *model;

	begin(page, "counter", "requests_total", "Requests that have ended.");
	for (enum request_outcome i = 0; i < N_OUTCOMES; i++) {
		TAILQ_FOREACH (model, &stats->catalog->models, link)
			sample(page, "", LABELS("model", model->entry.source.name, "status", outcome_name(i)),
			       (double)model->outcomes[i]);
		if (stats->outcomes_without_model[i])
			sample(page, "", LABELS("model", "", "status", outcome_name(i)),
			       (double)stats->outcomes_without_model[i]);
	}
}

struct layer_report {
	const char *model;
	char number[16];
	struct routing_report routing;
};

/* Works out every layer's report in advance, since each layer has several metrics and a metric's samples must stand
 * together. Returns NULL if memory is short. */
static struct layer_report *report_layers(const struct stats *stats, uint64_t now, size_t *ret_count)
{
	const struct model *model;
	size_t n = 0;

	TAILQ_FOREACH (model, &stats->catalog->models, link)
		n += model->n_layers;
	*ret_count = n;

	struct layer_report *reports = calloc(n + 1, sizeof *reports), *out = reports;
	if (!reports)
		return NULL;
	TAILQ_FOREACH (model, &stats->catalog->models, link) {
		for (const struct layer *layer = model->layers; layer < model->layers + model->n_layers;
		     layer++, out++) {
			out->model = model->entry.source.name;
			snprintf(out->number, sizeof out->number, "%u", layer->number);
			out->routing = routing_report(layer_meter_read(&layer->meter, PERIOD_RECENT, now),
						      stats->config->load_balance_alpha);
		}
	}
	return reports;
}

/* Writes the layers' routing metrics. A figure that is not finite gets no sample. */
static void put_routing(struct page *page, const struct layer_report *reports, size_t n)
{
	static const struct {
		const char *metric, *help;
		size_t field;
	} figures[] = {
		{ "layer_imbalance", "Standard deviation over mean of the recent load on the experts.",
		  offsetof(struct routing_report, imbalance) },
		{ "layer_chance_imbalance", "The imbalance that uniform routing of as many tokens would give.",
		  offsetof(struct routing_report, chance_imbalance) },
		{ "layer_load_balance_loss", "The router's recent load-balance loss.",
		  offsetof(struct routing_report, load_balance_loss) },
		{ "layer_z_loss", "The router's recent z-loss.", offsetof(struct routing_report, z_loss) },
	};

	for (size_t i = 0; i < ARRAY_SIZE(figures); i++) {
		begin(page, "gauge", figures[i].metric, figures[i].help);
		for (const struct layer_report *report = reports; report < reports + n; report++) {
			double value;

			memcpy(&value, (const char *)&report->routing + figures[i].field, sizeof value);
			if (isfinite(value))
				sample(page, "", LABELS("model", report->model, "layer", report->number), value);
		}
	}
}

static void put_ranks(struct page *page, const struct backend *backend)
{
	static const struct {
		const char *type, *metric, *help;
		size_t field;
		double unit;
	} figures[] = {
		{ "gauge", "rank_weight_bytes", "Weights and adapters that a rank holds.",
		  offsetof(struct rank_stats, weight_bytes), 1 },
		{ "counter", "rank_tokens_total", "Tokens that went to a rank, counted at each layer.",
		  offsetof(struct rank_stats, rows), 1 },
		{ "counter", "rank_slots_total", "Visits of tokens to a rank's experts.",
		  offsetof(struct rank_stats, slots), 1 },
		{ "counter", "rank_busy_seconds_total", "Time that a rank spent on its experts.",
		  offsetof(struct rank_stats, busy_ns), NS_PER_S },
		{ "counter", "rank_transferred_bytes_total", "Bytes sent to a rank and back.",
		  offsetof(struct rank_stats, transferred_bytes), 1 },
	};

	for (size_t i = 0; backend->n_ranks && i < ARRAY_SIZE(figures); i++) {
		begin(page, figures[i].type, figures[i].metric, figures[i].help);
		for (uint32_t n = 0; n < backend->n_ranks; n++) {
			const struct rank_stats *rank = &backend->ranks[n];
			const uint64_t value = *(const _Atomic(uint64_t) *)((const char *)rank + figures[i].field);
			char number[16];

			snprintf(number, sizeof number, "%u", n);
			sample(page, "", LABELS("rank", number, "host", rank->host, "device", rank->device),
			       (double)value / figures[i].unit);
		}
	}
}

static void put_daemon(struct page *page, const struct stats *stats)
{
	struct memory_uses uses = stats_memory(stats);

	begin(page, "gauge", "build_info", "The daemon's version and device.");
	sample(page, "", LABELS("version", MOED_VERSION, "device", stats_home(stats), "UUID", stats->gpu_uuid), 1);
	single(page, "gauge", "ready", "1 once the first models have loaded, until the daemon begins to stop.",
	       stats->is_ready);
	single(page, "gauge", "start_time_seconds", "When the daemon started, since the Unix epoch.",
	       (double)stats->start_time);
	single(page, "gauge", "clients", "Open connections.", (double)stats->clients);
	begin(page, "counter", "changes_total", "Loads, unloads and reloads since the start.");
	sample(page, "", LABELS("status", "ok"), (double)stats->changes_made);
	sample(page, "", LABELS("status", "error"), (double)stats->changes_failed);
	begin(page, "counter", "uploads_total", "Adapters that clients have sent.");
	sample(page, "", LABELS("status", "ok"), (double)stats->uploads_made);
	sample(page, "", LABELS("status", "error"), (double)stats->uploads_failed);
	begin(page, "gauge", "memory_bytes", "Memory that the daemon holds.");
	for (const struct memory_use *use = uses.items; use < uses.items + uses.count; use++)
		sample(page, "", LABELS("device", use->device, "kind", use->kind), (double)use->bytes);
}

char *metrics_text(const struct stats *stats, uint64_t now)
{
	char *text = NULL;
	size_t size, n_reports;
	struct page page = { open_memstream(&text, &size) };

	if (!page.out)
		return NULL;
	put_daemon(&page, stats);
	put_outcomes(&page, stats);
	put_totals(&page, &stats->meter, now);
	put_models(&page, stats->catalog, now);
	put_ranks(&page, stats->devices->items->backend);

	struct layer_report *reports = report_layers(stats, now, &n_reports);
	if (reports)
		put_routing(&page, reports, n_reports);

	bool failed = !reports || ferror(page.out);
	free(reports);
	if (fclose(page.out) == 0 && !failed)
		return text;
	free(text);
	return NULL;
}
