#include "daemon/catalog/tuning.h"

#include <stdlib.h>

#include "common/json.h"
#include "common/log.h"
#include "daemon/profiler/cache.h"
#include "daemon/profiler/profiler.h"

struct tuning_target {
	struct load *load;
	const struct model *model;
	struct profiler_job job;
	struct cache_key key;
};

static void target_init(struct tuning_target *target, struct load *load, const struct model *model,
			const struct layer *layer)
{
	const struct config *config = load->config;

	*target = (struct tuning_target){
		.load = load,
		.model = model,
		.job.order = { layer->backend->device->ordinal, config->max_batch_tokens, layer->need.kind,
			       layer->backend->tactics },
		.job.layer = layer->number,
		.job.mode = model_layer_mode(model),
		.key = { config->cache_dir, layer->backend, &target->job.order },
	};
	snprintf(target->job.folder, sizeof target->job.folder, "%s", model->entry.source.folder);
}

static bool are_alike(const struct layer *a, const struct layer *b)
{
	return a->device == b->device && a->need.kind == b->need.kind;
}

static const struct layer *first_of_kind(const struct model *model, const struct layer *layer)
{
	const struct layer *first = model->layers;

	while (!are_alike(first, layer))
		first++;
	return first;
}

static int tick(void *context, const char *step, struct error *err)
{
	const struct tuning_target *target = context;

	return load_report(&target->load->progress, err, "Trying tactics on layer %u of %s: %s", target->job.layer,
			   target->model->entry.source.name, step);
}

static int run_trials(struct tuning_target *target, struct trial trials[TACTIC_COUNT], struct error *err)
{
	const struct profiler profiler = { target->load->config->tune_timeout_ms * NS_PER_MS, tick, target };
	const char *name = target->model->entry.source.name;

	log_info("%s: trying tactics on layer %u", name, target->job.layer);

	int r = profiler_run(&profiler, &target->job, trials, err);
	if (r < 0)
		error_prefix(err, "%s: cannot try tactics on layer %u", name, target->job.layer);
	else if (cache_write(&target->key, trials, err) < 0)
		log_warning("%s, so the next start will try the tactics again", err->message);
	return r;
}

static void log_outcome(const struct model *model, const struct layer *layer, const struct trial *trials)
{
	const char *name = model->entry.source.name;
	struct name_list list = { "" };

	for (enum tactic tactic = 0; tactic < TACTIC_COUNT; tactic++)
		if (trials[tactic].verdict > VERDICT_PASSED)
			log_warning("%s: the tactic %s is rejected (%s): %s", name, tactic_names[tactic],
				    verdict_names[trials[tactic].verdict], trials[tactic].reason);
	for (uint32_t range = 0; range < TACTIC_RANGES && trials[TACTIC_MMA_SYNC].us[range] > 0; range++)
		name_list_add(&list, tactic_names[layer->tactics.of_range[range]]);
	log_info("%s: layers like %u use, from the smallest batches up: %s", name, layer->number, list.text);
}

/* ---- While loading ---- */

static int choose_for_kind(struct load *load, const struct model *model, struct layer *layer, struct error *err)
{
	struct trial trials[TACTIC_COUNT];
	struct tuning_target target;

	target_init(&target, load, model, layer);

	int r = cache_read(&target.key, trials, err);
	if (r < 0 && r != -ENOENT)
		log_info("%s", err->message);
	if (r < 0 && !load->may_profile) {
		log_info("%s: mma-sync serves layers like %u until moectl tune has tried the other tactics",
			 model->entry.source.name, layer->number);
		return 0;
	}
	if (r < 0)
		r = run_trials(&target, trials, err);
	if (r == 0) {
		layer->tactics = tactics_choose(trials, TACTIC_COUNT);
		log_outcome(model, layer, trials);
	} else if (r != -ECANCELED) {
		log_warning("%s; mma-sync serves", err->message);
	}
	return r == -ECANCELED ? r : 0;
}

int tuning_choose(struct load *load, struct model *model, struct error *err)
{
	for (struct layer *layer = model->layers; layer < model->layers + model->n_layers; layer++) {
		const struct layer *first = first_of_kind(model, layer);

		int r = layer == first && layer->backend->tactics ? choose_for_kind(load, model, layer, err) : 0;
		if (r < 0)
			return r;
		layer->tactics = first->tactics;
	}
	return 0;
}

int tuning_apply(struct layer *layer, struct error *err)
{
	struct backend *backend = layer->backend;

	int r = backend->tactics ? backend->ops->use_tactics(backend, layer->weights, &layer->tactics, err) : 0;
	if (r < 0)
		error_append(err, "; to do without that tactic, give --tactic mma-sync");
	return r;
}

/* ---- While serving ---- */

/* Holds what new trials of served models have shown. */
struct tuning_results {
	size_t count;
	struct tuning_result {
		struct model *model;
		const struct layer *layer; /* the first of its kind */
		struct trial trials[TACTIC_COUNT];
	} * items;
};

static int try_model(struct load *load, struct model *model, struct tuning_results *results, struct error *err)
{
	for (struct layer *layer = model->layers; layer < model->layers + model->n_layers; layer++) {
		if (!layer->backend->tactics || layer != first_of_kind(model, layer))
			continue;

		struct tuning_result *items = reallocarray(results->items, results->count + 1, sizeof *items);
		struct tuning_target target;

		if (!items)
			return error_no_memory(err);
		results->items = items;
		items[results->count] = (struct tuning_result){ model, layer };
		target_init(&target, load, model, layer);

		int r = run_trials(&target, items[results->count++].trials, err);
		if (r < 0)
			return r;
	}
	return 0;
}

static int adopt(const struct tuning_result *result, struct error *err)
{
	struct model *model = result->model;

	for (struct layer *layer = model->layers; layer < model->layers + model->n_layers; layer++) {
		if (!are_alike(layer, result->layer))
			continue;

		const struct tactic_choice choice = tactics_choose(result->trials, layer->tactics.of_range[0]);

		int r = layer->backend->ops->use_tactics(layer->backend, layer->weights, &choice, err);
		if (r < 0)
			return r;
		layer->tactics = choice;
	}
	log_outcome(model, result->layer, result->trials);
	return 0;
}

static void describe_trial(json_object *out, enum tactic tactic, const struct trial *trial, uint32_t ranges)
{
	json_add_text(out, "tactic", tactic_names[tactic]);
	json_add_text(out, "verdict", verdict_names[trial->verdict]);
	if (trial->verdict != VERDICT_PASSED) {
		json_add_text(out, "reason", trial->reason);
		return;
	}
	json_add_hex(out, "bits", trial->bits);

	json_object *times = json_add(out, "us", json_object_new_array());
	for (uint32_t range = 0; range < ranges; range++)
		json_add_real(times, NULL, trial->us[range]);
}

static void describe_choice(json_object *out, const char *key, struct tactic_choice choice, uint32_t ranges)
{
	json_object *names = json_add(out, key, json_object_new_array());

	for (uint32_t range = 0; range < ranges; range++)
		json_add_text(names, NULL, tactic_names[choice.of_range[range]]);
}

static char *summarize(const struct tuning_results *results, uint32_t max_rows)
{
	const uint32_t ranges = tactic_range_of(max_rows) + 1;
	json_object *root = json_start(), *list = json_add(root, "tuned", json_object_new_array());

	for (size_t i = 0; i < results->count; i++) {
		const struct tuning_result *result = &results->items[i];
		json_object *out = json_add(list, NULL, json_object_new_object());

		json_add_text(out, "model", result->model->entry.source.name);
		json_add_count(out, "layer", result->layer->number);

		json_object *tokens = json_add(out, "tokens", json_object_new_array());
		for (uint32_t range = 0; range < ranges; range++)
			json_add_count(tokens, NULL, tactic_range_tokens(range, max_rows));

		json_object *trials = json_add(out, "trials", json_object_new_array());
		for (enum tactic tactic = 0; tactic < TACTIC_COUNT; tactic++)
			if (result->trials[tactic].verdict != VERDICT_UNTRIED)
				describe_trial(json_add(trials, NULL, json_object_new_object()), tactic,
					       &result->trials[tactic], ranges);
		describe_choice(out, "serving", result->layer->tactics, ranges);
		describe_choice(out, "after_next_load", tactics_choose(result->trials, TACTIC_COUNT), ranges);
	}
	return json_finish(root);
}

int tuning_run(struct load *load, const struct catalog *catalog, const struct model *named, char **ret_summary,
	       struct error *err)
{
	struct tuning_results results = { 0 };
	struct model *model;
	int r = 0;

	TAILQ_FOREACH (model, &catalog->models, link)
		if (r == 0 && (!named || model == named))
			r = try_model(load, model, &results, err);
	for (size_t i = 0; r == 0 && i < results.count; i++)
		r = adopt(&results.items[i], err);
	if (r == 0 && !(*ret_summary = summarize(&results, load->config->max_batch_tokens)))
		r = error_no_memory(err);
	free(results.items);
	return r;
}
