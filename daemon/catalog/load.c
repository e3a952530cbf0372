#include "daemon/catalog/load.h"

#include <stdarg.h>
#include <stdlib.h>

#include "common/log.h"
#include "common/util.h"
#include "daemon/catalog/tuning.h"
#include "daemon/checkpoint/adapter.h"
#include "daemon/checkpoint/stamp.h"

#define LOG_INTERVAL_NS NS_PER_S
#define MIB (1024.0 * 1024.0)

/* A model or an adapter of the stock, and its files. */
struct opened {
	TAILQ_ENTRY(opened) link;
	struct model *model;
	struct checkpoint *checkpoint;
	struct adapter *adapter; /* NULL for the model itself */
	struct checkpoint_adapter *updates;
};

void load_init(struct load *load, struct backend *backend)
{
	*load = (struct load){ .backend = backend };
	stock_init(&load->stock);
	TAILQ_INIT(&load->opened);
}

static struct opened *new_opened(struct load *load)
{
	struct opened *opened = calloc(1, sizeof *opened);

	if (opened)
		TAILQ_INSERT_TAIL(&load->opened, opened, link);
	return opened;
}

void load_close(struct load *load)
{
	for (struct opened *opened = TAILQ_FIRST(&load->opened), *next; opened; opened = next) {
		next = TAILQ_NEXT(opened, link);
		if (opened->updates)
			adapter_close(opened->updates);
		checkpoint_close(opened->checkpoint);
		free(opened);
	}
	TAILQ_INIT(&load->opened);
}

int load_report(struct load *load, struct error *err, const char *format, ...)
{
	char text[512];
	va_list args;

	if (load->cancelled)
		return error_set(err, -ECANCELED, "the load was cancelled");
	va_start(args, format);
	vsnprintf(text, sizeof text, format, args);
	va_end(args);
	if (load->report)
		load->report(text);
	return 0;
}

static int blame(const char *model, const char *adapter, int result, struct error *err)
{
	if (result < 0 && adapter)
		error_prefix(err, "cannot load %s: adapter %s", model, adapter);
	else if (result < 0)
		error_prefix(err, "cannot load %s", model);
	return result;
}

/* ---- Models ---- */

static bool in_range(const struct layer_range *range, uint32_t number)
{
	return range->first <= number && number <= range->last;
}

static bool is_selected(const struct layer_ranges *ranges, uint32_t number)
{
	for (size_t i = 0; i < ranges->count; i++)
		if (in_range(&ranges->items[i], number))
			return true;
	return ranges->count == 0;
}

/* A range may span dense layers, but one that selects nothing is a mistake. */
static int check_ranges(const struct layer_ranges *ranges, const uint32_t *numbers, size_t n, struct error *err)
{
	for (const struct layer_range *range = ranges->items; range < ranges->items + ranges->count; range++) {
		size_t i = 0;

		while (i < n && !in_range(range, numbers[i]))
			i++;
		if (i == n)
			return error_set(err, -ENOENT,
					 "--layers: no MoE layer is within %u-%u; the model has %zu, from %u to %u",
					 range->first, range->last, n, numbers[0], numbers[n - 1]);
	}
	return 0;
}

static int select_layers(const struct load *load, struct model *model, struct error *err)
{
	const struct layer_list *list = &model->config.layers;

	int r = check_ranges(&load->options.layers, list->moe, list->n_moe, err);
	if (r < 0)
		return r;
	model->layers = calloc(list->n_moe, sizeof *model->layers);
	if (!model->layers)
		return error_no_memory(err);
	for (size_t i = 0; i < list->n_moe; i++)
		if (is_selected(&load->options.layers, list->moe[i]))
			model->layers[model->n_layers++] = (struct layer){ list->moe[i], .backend = load->backend };
	return 0;
}

typedef int layer_user(struct load *load, struct layer *layer, const struct checkpoint_layer *source,
		       struct error *err);

static int with_layer(struct load *load, const struct opened *opened, struct layer *layer, layer_user *use,
		      struct error *err)
{
	struct checkpoint_layer *source;

	int r = checkpoint_layer_open_as(opened->checkpoint, layer->number, layer_mode_of(&load->options), &source,
					 err);
	if (r == 0) {
		r = use(load, layer, source, err);
		checkpoint_layer_close(source);
	}
	if (r < 0)
		error_prefix(err, "layer %u", layer->number);
	return r;
}

static int measure_layer(struct load *load, struct layer *layer, const struct checkpoint_layer *source,
			 struct error *err)
{
	struct backend_need need = { source->resident_bytes };

	int r = load->backend ? load->backend->ops->measure(load->backend, &source->desc, &need, err) : 0;
	layer->kind = need.kind;
	load->need.weights += need.weights;
	load->need.scratch = MAX(load->need.scratch, need.scratch);
	return r;
}

static int open_model(struct load *load, const struct source *source, struct error *err)
{
	struct opened *opened = new_opened(load);
	struct model *model = opened ? opened->model = calloc(1, sizeof *model) : NULL;

	if (!model)
		return error_no_memory(err);
	model->held = (struct holding){ *source, folder_stamp(source->folder) };
	model->options = load->options;
	TAILQ_INIT(&model->adapters);
	TAILQ_INSERT_TAIL(&load->stock.models, model, link);

	int r = checkpoint_open(source->folder, &opened->checkpoint, err);
	if (r < 0)
		return r;
	model->config = *checkpoint_config(opened->checkpoint);
	r = select_layers(load, model, err);
	for (size_t i = 0; r == 0 && i < model->n_layers; i++) {
		r = load_report(load, err, "Checking %s: layer %zu of %zu", source->name, i + 1, model->n_layers);
		if (r == 0)
			r = with_layer(load, opened, &model->layers[i], measure_layer, err);
	}
	return r;
}

int load_add_model(struct load *load, const struct source *source, struct error *err)
{
	return blame(source->name, NULL, open_model(load, source, err), err);
}

static int fill_layer(struct load *load, struct layer *layer, const struct checkpoint_layer *source, struct error *err)
{
	const struct layer_desc *desc = &source->desc;

	layer->hidden = desc->hidden;
	layer->expert_hidden = layer_expert_hidden(desc);
	layer->vocabulary = desc->router.vocabulary;
	layer->width = desc->routed.width;
	layer->experts = desc->routed.count;
	layer->top_k = desc->router.top_k;
	layer->shared_width = desc->shared.count ? desc->shared.width : 0;
	snprintf(layer->format, sizeof layer->format, "%s", source->format);
	layer->fingerprint = source->fingerprint;

	if (!layer_meter_init(&layer->meter, layer_footprint(desc), layer->experts,
			      load->config->recent_ms * NS_PER_MS))
		return error_no_memory(err);

	int r = layer->backend->ops->load(layer->backend, desc, &layer->weights, err);
	if (r < 0)
		return r;
	layer->rounds_activations = layer->weights->integer_inputs ||
				    matrix_quantization(&desc->routed.up, 0)->rounding.kind != ROUNDING_NONE;
	return tuning_apply(layer, err);
}

static int fill_model(struct load *load, const struct opened *opened, struct error *err)
{
	struct model *model = opened->model;
	const char *name = model->held.source.name;
	uint64_t start = now_ns(), logged = start;

	log_info("%s: loading %zu of %u MoE layers (%s)", name, model->n_layers, model->config.layers.n_moe,
		 model->config.model_type);
	for (size_t i = 0; i < model->n_layers; i++) {
		int r = load_report(load, err, "Loading %s: layer %zu of %zu", name, i + 1, model->n_layers);
		if (r == 0)
			r = with_layer(load, opened, &model->layers[i], fill_layer, err);
		if (r < 0)
			return r;
		model->held.bytes += model->layers[i].weights->bytes;

		uint64_t now = now_ns();
		if (now - logged >= LOG_INTERVAL_NS || i + 1 == model->n_layers) {
			log_info("%s: loaded %zu of %zu layers, %.1f MB in %.1f s", name, i + 1, model->n_layers,
				 (double)model->held.bytes / 1e6, (double)(now - start) / NS_PER_S);
			logged = now;
		}
	}
	if (load->options.activations == ACTIVATIONS_QUANTIZED &&
	    !model->layers[model->n_layers - 1].rounds_activations)
		log_warning("%s: the checkpoint describes no quantized activations for %s, so they stay exact", name,
			    model->layers[model->n_layers - 1].backend->device);
	return 0;
}

/* ---- Adapters ---- */

static int open_adapter(struct load *load, struct model *model, const struct source *source, struct error *err)
{
	size_t size = sizeof(struct adapter) + model->n_layers * sizeof(struct backend_adapter *);
	struct opened *opened = new_opened(load);
	struct adapter *adapter = opened ? opened->adapter = calloc(1, size) : NULL;

	if (!adapter)
		return error_no_memory(err);
	adapter->held = (struct holding){ *source, folder_stamp(source->folder) };
	adapter->model = opened->model = model;
	TAILQ_INSERT_TAIL(&load->stock.adapters, adapter, link);

	int r = load_report(load, err, "Checking the adapter %s", source->name);
	if (r == 0)
		r = adapter_open(&model->config, source->folder, &opened->updates, err);
	if (r != 0)
		return r;
	adapter->rank = opened->updates->rank;
	adapter->fingerprint = opened->updates->fingerprint;
	snprintf(adapter->unapplied, sizeof adapter->unapplied, "%s", opened->updates->unapplied);
	load->need.weights += opened->updates->bytes / model->config.layers.n_moe * model->n_layers; /* an estimate */
	return 0;
}

int load_add_adapter(struct load *load, struct model *model, const struct source *source, struct error *err)
{
	return blame(model->held.source.name, source->name, open_adapter(load, model, source, err), err);
}

struct part_of_adapter {
	struct layer *layer;
	struct backend_adapter **part;
};

static int fill_part(void *context, const struct adapter_desc *desc, struct error *err)
{
	const struct part_of_adapter *target = context;
	struct backend *backend = target->layer->backend;

	return backend->ops->load_adapter(backend, target->layer->weights, desc, target->part, err);
}

static int fill_adapter(struct load *load, const struct opened *opened, struct error *err)
{
	struct adapter *adapter = opened->adapter;
	struct model *model = opened->model;
	const char *name = adapter->held.source.name;

	for (size_t i = 0; i < model->n_layers; i++) {
		int r = load_report(load, err, "Loading the adapter %s: layer %zu of %zu", name, i + 1,
				    model->n_layers);
		if (r == 0)
			r = adapter_read_layer(opened->updates, model->layers[i].number, fill_part,
					       &(struct part_of_adapter){ &model->layers[i], &adapter->parts[i] }, err);
		if (r < 0)
			return r;
		adapter->held.bytes += adapter->parts[i] ? adapter->parts[i]->bytes : 0;
	}
	if (adapter->held.bytes)
		log_info("%s: loaded adapter %s, rank %u, %.1f MB", model->held.source.name, name, adapter->rank,
			 (double)adapter->held.bytes / 1e6);
	else
		log_warning("%s: adapter %s changes no expert that is served", model->held.source.name, name);
	return 0;
}

/* ---- Both ---- */

/* A larger scratch is allocated whole, before the old one goes. */
static int check_fit(const struct load *load, struct error *err)
{
	struct backend *backend = load->backend;
	uint64_t scratch = load->need.scratch > backend->scratch_bytes ? load->need.scratch : 0, room;
	struct name_list names = { "" };
	const struct opened *opened;

	int r = backend->ops->free_memory(backend, &room, err);
	if (r < 0 || load->need.weights + scratch <= room)
		return r;
	TAILQ_FOREACH (opened, &load->opened, link)
		name_list_add(&names, (opened->adapter ? &opened->adapter->held : &opened->model->held)->source.name);
	return error_set(
		err, -ENOMEM,
		"%.200s will not fit on %s: it needs %.1f MiB for weights and %.1f MiB for scratch memory, and "
		"%.1f MiB are free; unload a model first, or lower --layers or --max-batch-tokens",
		names.text, backend->device, (double)load->need.weights / MIB, (double)scratch / MIB,
		(double)room / MIB);
}

int load_fill(struct load *load, struct error *err)
{
	int r = TAILQ_EMPTY(&load->opened) ? 0 : check_fit(load, err);
	struct model *model;

	/* First, while the memory is free. */
	TAILQ_FOREACH (model, &load->stock.models, link)
		if (r == 0)
			r = tuning_choose(load, model, err);
	for (const struct opened *opened = TAILQ_FIRST(&load->opened); opened && r == 0;
	     opened = TAILQ_NEXT(opened, link))
		r = blame(opened->model->held.source.name, opened->adapter ? opened->adapter->held.source.name : NULL,
			  (opened->adapter ? fill_adapter : fill_model)(load, opened, err), err);
	return r;
}
