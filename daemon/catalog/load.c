#include "daemon/catalog/load.h"

#include <stdlib.h>
#include <unistd.h>

#include "checkpoint/checkpoint.h"
#include "common/log.h"
#include "common/util.h"
#include "daemon/catalog/fit.h"
#include "daemon/catalog/tuning.h"
#include "daemon/ranks/origin.h"
#include "daemon/ranks/placement.h"

#define LOG_INTERVAL_NS NS_PER_S

/* Passes on the result of opening a source. An operator may well see a path that the daemon does not. */
static int mark_unreachable(int r, const struct source *source, struct error *err)
{
	if (r == -EACCES || (r == -ENOENT && access(source->folder, F_OK) < 0))
		error_set_reason(err, REASON_NO_PATH);
	return r;
}

/* Pairs a model or an adapter that is being loaded with its open files. */
struct opened {
	TAILQ_ENTRY(opened) link;
	struct model *model;
	struct checkpoint *checkpoint;
	struct adapter *adapter; /* NULL for the model itself */
	struct checkpoint_adapter *updates;
	const struct upload *upload; /* NULL unless the adapter is one */
	uint64_t serial;	     /* as in struct origin */
};

void load_init(struct load *load, const struct devices *devices, const struct config *config)
{
	*load = (struct load){ devices, config->loading, config };
	weight_set_init(&load->loaded);
	TAILQ_INIT(&load->opened);
}

static struct opened *new_opened(struct load *load)
{
	static uint64_t last_serial; /* needs no lock, since only one load runs at a time */
	struct opened *opened = calloc(1, sizeof *opened);

	if (opened) {
		opened->serial = ++last_serial;
		TAILQ_INSERT_TAIL(&load->opened, opened, link);
	}
	return opened;
}

/* The result points at *origin. */
static struct blob describe_origin(const struct opened *opened, const struct layer *layer, uint64_t identity,
				   struct origin *origin)
{
	const struct catalog_entry *entry = opened->adapter ? &opened->adapter->entry : &opened->model->entry;

	*origin = (struct origin){ opened->serial, identity, layer->number, model_layer_mode(opened->model) };
	snprintf(origin->folder, sizeof origin->folder, "%s", entry->source.folder);
	return (struct blob){ origin, sizeof *origin };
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
	json_object_put(load->placement);
	load->placement = NULL;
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

static size_t count_moe_layers(const struct model *model)
{
	size_t count;

	model_config_layers(model->config, &count);
	return count;
}

/* A range may span dense layers, but one that selects nothing is a mistake. */
static int check_ranges(const char *flag, const struct layer_ranges *ranges, const uint32_t *numbers, size_t n,
			struct error *err)
{
	for (const struct layer_range *range = ranges->items; range < ranges->items + ranges->count; range++) {
		size_t i = 0;

		while (i < n && numbers[i] < range->first)
			i++;
		if (i == n || numbers[i] > range->last)
			return error_set(err, -ENOENT,
					 "%s: no MoE layer is within %u-%u; the model has %zu, from %u to %u", flag,
					 range->first, range->last, n, numbers[0], numbers[n - 1]);
	}
	return 0;
}

static void put_on(const struct load *load, struct layer *layer, struct device_choice name)
{
	layer->device = load->devices ? devices_find(load->devices, name) : 0;
	layer->backend = load->devices ? load->devices->items[layer->device].backend : NULL;
	layer->may_move = name.kind == DEVICE_AUTO;
}

/* The old weights still fill the GPU. Moving the new ones for that would slow the model for good, so it is refused. */
static bool was_at_home(const struct model *old, uint32_t number)
{
	for (size_t i = 0; old && i < old->n_layers; i++)
		if (old->layers[i].number == number)
			return old->layers[i].device == 0;
	return false;
}

static int select_layers(const struct load *load, struct model *model, const struct model *old, struct error *err)
{
	const struct layer_ranges *wanted = &load->options.layers;
	size_t n;
	const uint32_t *numbers = model_config_layers(model->config, &n);

	int r = check_ranges("--layers", wanted, numbers, n, err);
	if (r == 0)
		r = check_ranges("--place", &load->config->place.layers, numbers, n, err);
	if (r < 0)
		return r;
	model->layers = calloc(n, sizeof *model->layers);
	if (!model->layers)
		return error_no_memory(err);
	for (size_t i = 0; i < n; i++) {
		if (wanted->count && layer_ranges_find(wanted, numbers[i]) == wanted->count)
			continue;

		struct layer *layer = &model->layers[model->n_layers++];
		layer->model = model;
		layer->number = numbers[i];
		put_on(load, layer, config_device_of(load->config, layer->number));
		layer->may_move &= !was_at_home(old, layer->number);
	}
	return 0;
}

typedef int layer_user(struct load *load, struct layer *layer, const struct checkpoint_layer *source,
		       struct error *err);

static int with_layer(struct load *load, const struct opened *opened, struct layer *layer, layer_user *use,
		      struct error *err)
{
	uint16_t owners[LAYER_MAX_EXPERTS];
	struct checkpoint_layer *source;
	struct origin origin;

	int r = checkpoint_layer_open_as(opened->checkpoint, layer->number, model_layer_mode(opened->model), &source,
					 err);
	if (r == 0) {
		if (!layer->identity) /* a load opens each layer at least twice, and the samples are read only once */
			r = checkpoint_layer_identity(source, &layer->identity, err);
		if (r == 0 && load->placement)
			r = placement_find(load->placement, opened->model->entry.source.name, layer->number,
					   source->desc.routed.count, owners, err);
		source->desc.owners = r > 0 ? owners : NULL;
		source->desc.origin = describe_origin(opened, layer, layer->identity, &origin);
		if (r >= 0)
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
	layer->need = (struct backend_need){ .weights = source->resident_bytes };
	return layer->backend ? layer->backend->ops->measure(layer->backend, &source->desc, &layer->need, err) : 0;
}

static int read_placement(struct load *load, const struct model *model, struct error *err)
{
	const char *path = load->config->placement, *name = model->entry.source.name;
	const uint32_t groups = load->devices ? load->devices->items->backend->n_groups : 0;
	uint16_t owners[LAYER_MAX_EXPERTS];
	size_t unnamed = 0;

	int r = *path && !load->placement ? placement_read(path, groups, &load->placement, err) : 0;
	for (size_t i = 0; load->placement && i < model->n_layers; i++)
		unnamed += placement_find(load->placement, name, model->layers[i].number, 0, owners, NULL) == 0;
	if (unnamed)
		log_warning("%s: %s leaves out %zu of its %zu layers, whose experts go to the ranks in order", name,
			    path, unnamed, model->n_layers);
	return r;
}

static int open_model(struct load *load, const struct source *source, const struct model *old, struct error *err)
{
	struct opened *opened = new_opened(load);
	struct model *model = opened ? opened->model = calloc(1, sizeof *model) : NULL;

	if (!model)
		return error_no_memory(err);
	model->entry = (struct catalog_entry){ *source, checkpoint_files_hash(source->folder) };
	model->options = load->options;
	TAILQ_INIT(&model->adapters);
	TAILQ_INIT(&model->uploads);
	meter_init(&model->meter, load->config->recent_ms * NS_PER_MS, now_ns());
	TAILQ_INSERT_TAIL(&load->loaded.models, model, link);

	int r = mark_unreachable(checkpoint_open(source->folder, &opened->checkpoint, err), source, err);
	if (r < 0)
		return r;
	model->config = model_config_copy(checkpoint_config(opened->checkpoint));
	r = model->config ? select_layers(load, model, old, err) : error_no_memory(err);
	if (r == 0)
		r = read_placement(load, model, err);
	for (size_t i = 0; r == 0 && i < model->n_layers; i++) {
		r = load_report(&load->progress, err, "Checking %s: layer %zu of %zu", source->name, i + 1,
				model->n_layers);
		if (r == 0)
			r = with_layer(load, opened, &model->layers[i], measure_layer, err);
	}
	return r;
}

int load_add_model(struct load *load, const struct source *source, const struct model *old, struct error *err)
{
	return blame(source->name, NULL, open_model(load, source, old, err), err);
}

static int fill_layer(struct load *load, struct layer *layer, const struct checkpoint_layer *source, struct error *err)
{
	const struct served_device *device = &load->devices->items[layer->device];
	const struct layer_desc *desc = &source->desc;

	snprintf(layer->format, sizeof layer->format, "%s", source->format);
	layer->fingerprint = source->fingerprint;
	layer->activation = desc->activation;
	layer->weighs_inputs = desc->weigh_inputs;

	if (!layer_meter_init(&layer->meter, layer_footprint(desc), layer_sizes(desc),
			      load->config->recent_ms * NS_PER_MS))
		return error_no_memory(err);

	int r = checkpoint_layer_experts_digest(source, &layer->experts_digest, err);
	if (r == 0)
		r = backend_load(device->backend, device->context, desc, &layer->weights, err);
	if (r == 0 && device->staging)
		r = staging_reserve(device->staging, layer->weights, err);
	if (r < 0)
		return r;
	layer->rounds_activations = layer->weights->rounds_inputs ||
				    matrix_quantization(&desc->routed.up, 0)->rounding.kind != ROUNDING_NONE;
	return tuning_apply(layer, err);
}

static void warn_if_nothing_is_rounded(const struct load *load, const struct model *model)
{
	const struct layer *last = &model->layers[model->n_layers - 1];
	const char *name = model->entry.source.name, *device = last->backend->device->name;

	if (last->rounds_activations)
		return;
	if (load->options.activations == ACTIVATIONS_QUANTIZED)
		log_warning("%s: the checkpoint describes no quantized activations for %s, so they stay exact", name,
			    device);
	if (load->options.activations == ACTIVATIONS_BF16)
		log_warning("%s: --activations bf16 changes nothing on %s; it is for BF16 weights and the avx512-bf16 "
			    "kernels",
			    name, device);
}

static void warn_of_adapter_beside(const struct opened *opened)
{
	const struct catalog_entry *model = &opened->model->entry;

	if (!adapter_lies_beside(opened->checkpoint))
		return;
	for (const struct opened *other = opened; other; other = TAILQ_NEXT(other, link))
		if (other->adapter && other->model == opened->model &&
		    other->adapter->entry.files_hash == model->files_hash)
			return;
	log_warning("%s: its folder also has a LoRA adapter, which is not loaded; to load it, add --adapter NAME=%s",
		    model->source.name, model->source.folder);
}

static int fill_model(struct load *load, const struct opened *opened, struct error *err)
{
	struct model *model = opened->model;
	const char *name = model->entry.source.name;
	uint64_t start = now_ns(), logged = start;

	log_info("%s: loading %zu of %zu MoE layers (%s)", name, model->n_layers, count_moe_layers(model),
		 model_config_family(model->config));
	fit_log_split(model, load->devices);
	for (size_t i = 0; i < model->n_layers; i++) {
		int r = load_report(&load->progress, err, "Loading %s: layer %zu of %zu", name, i + 1, model->n_layers);
		if (r == 0)
			r = with_layer(load, opened, &model->layers[i], fill_layer, err);
		if (r < 0)
			return r;
		model->entry.bytes += model->layers[i].weights->bytes;

		uint64_t now = now_ns();
		if (now - logged >= LOG_INTERVAL_NS || i + 1 == model->n_layers) {
			log_info("%s: loaded %zu of %zu layers, %.1f MB in %.1f s", name, i + 1, model->n_layers,
				 (double)model->entry.bytes / 1e6, (double)(now - start) / NS_PER_S);
			logged = now;
		}
	}
	warn_if_nothing_is_rounded(load, model);
	warn_of_adapter_beside(opened);
	return 0;
}

/* ---- Adapters ---- */

static int open_adapter(struct load *load, struct model *model, const struct source *source, struct upload *upload,
			struct error *err)
{
	size_t size = sizeof(struct adapter) + model->n_layers * sizeof(struct backend_adapter *);
	struct opened *opened = new_opened(load);
	struct adapter *adapter = opened ? opened->adapter = calloc(1, size) : NULL;

	if (!adapter)
		return error_no_memory(err);
	adapter->entry = (struct catalog_entry){ *source, upload ? 0 : checkpoint_files_hash(source->folder) };
	if (upload) {
		adapter->entry.handle = upload->replaces;
		adapter->owner = upload->owner;
		opened->upload = upload;
		upload->adapter = adapter;
	}
	adapter->model = opened->model = model;
	TAILQ_INSERT_TAIL(&load->loaded.adapters, adapter, link);

	int r = load_report(&load->progress, err, "Checking the adapter %s", source->name);
	if (r == 0)
		r = upload ? adapter_open_upload(model->config, &upload->files, &opened->updates, err)
			   : adapter_open(model->config, source->folder, &opened->updates, err);
	if (r != 0)
		return upload ? r : mark_unreachable(r, source, err);
	adapter->rank = opened->updates->rank;
	adapter->fingerprint = opened->updates->fingerprint;
	adapter->identity = opened->updates->identity;
	snprintf(adapter->unapplied, sizeof adapter->unapplied, "%s", opened->updates->unapplied);
	adapter->layer_estimate = opened->updates->bytes / count_moe_layers(model);
	return 0;
}

int load_add_adapter(struct load *load, struct model *model, const struct source *source, struct error *err)
{
	return blame(model->entry.source.name, source->name, open_adapter(load, model, source, NULL, err), err);
}

int load_add_upload(struct load *load, struct model *model, struct upload *upload, struct error *err)
{
	struct source source = { 0 };

	memcpy(source.name, upload->name, sizeof source.name);
	return blame(model->entry.source.name, source.name, open_adapter(load, model, &source, upload, err), err);
}

struct part_of_adapter {
	const struct opened *opened;
	struct layer *layer;
	struct backend_adapter **part;
};

static int fill_part(void *context, const struct adapter_desc *desc, struct error *err)
{
	const struct part_of_adapter *target = context;
	struct backend *backend = target->layer->backend;
	struct adapter_desc told = *desc;
	struct origin origin;

	if (target->opened->upload)
		return upload_load_part(target->opened->upload, target->opened->adapter->entry.bytes, target->layer,
					desc, target->part, err);
	told.origin = describe_origin(target->opened, target->layer, target->opened->updates->identity, &origin);
	return backend_load_adapter(backend, target->layer->weights, &told, target->part, err);
}

static int fill_adapter(struct load *load, const struct opened *opened, struct error *err)
{
	struct adapter *adapter = opened->adapter;
	struct model *model = opened->model;
	const char *name = adapter->entry.source.name;

	for (size_t i = 0; i < model->n_layers; i++) {
		int r = load_report(&load->progress, err, "Loading the adapter %s: layer %zu of %zu", name, i + 1,
				    model->n_layers);
		if (r == 0)
			r = adapter_read_layer(
				opened->updates, model->layers[i].number, fill_part,
				&(struct part_of_adapter){ opened, &model->layers[i], &adapter->parts[i] }, err);
		if (r < 0)
			return r;
		adapter->entry.bytes += adapter->parts[i] ? adapter->parts[i]->bytes : 0;
	}
	if (opened->upload) /* A client must not be able to fill the log. */
		return 0;
	if (adapter->entry.bytes)
		log_info("%s: loaded adapter %s, rank %u, %.1f MB", model->entry.source.name, name, adapter->rank,
			 (double)adapter->entry.bytes / 1e6);
	else
		log_warning("%s: adapter %s changes no expert that is served", model->entry.source.name, name);
	return 0;
}

/* ---- Both ---- */

/* Moves those of a model's layers that may move to the CPU, from the last on, while the first device is too full. */
static int move_excess(struct load *load, const struct opened *opened, struct error *err)
{
	const char *name = opened->model->entry.source.name;

	for (size_t i = opened->model->n_layers; i-- > 0;) {
		struct layer *layer = &opened->model->layers[i];

		if (!layer->may_move)
			continue;

		int r = fit_is_home_too_full(&load->loaded, load->devices, err);
		if (r <= 0)
			return r;
		put_on(load, layer, (struct device_choice){ DEVICE_CPU });
		r = load_report(&load->progress, err, "Placing %s: layer %u", name, layer->number);
		if (r == 0)
			r = with_layer(load, opened, layer, measure_layer, err);
		if (r < 0)
			return blame(name, NULL, r, err);
	}
	return 0;
}

static int make_fit(struct load *load, struct error *err)
{
	int r = 0;

	for (const struct opened *opened = TAILQ_LAST(&load->opened, opened_list); opened && r == 0;
	     opened = TAILQ_PREV(opened, opened_list, link))
		if (!opened->adapter && load->devices->count > 1)
			r = move_excess(load, opened, err);
	return r < 0 ? r : fit_check(&load->loaded, load->devices, err);
}

int load_fill(struct load *load, struct error *err)
{
	int r = make_fit(load, err);
	struct model *model;

	/* Tactics are tried first, while the device's memory is still free. */
	TAILQ_FOREACH (model, &load->loaded.models, link)
		if (r == 0)
			r = tuning_choose(load, model, err);
	for (const struct opened *opened = TAILQ_FIRST(&load->opened); opened && r == 0;
	     opened = TAILQ_NEXT(opened, link))
		r = blame(opened->model->entry.source.name, opened->adapter ? opened->adapter->entry.source.name : NULL,
			  (opened->adapter ? fill_adapter : fill_model)(load, opened, err), err);
	return r;
}
