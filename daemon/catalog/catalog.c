#include "daemon/catalog/catalog.h"

#include <inttypes.h>
#include <stdlib.h>

/* ---- Weights that are not served ---- */

void weight_set_init(struct weight_set *set)
{
	TAILQ_INIT(&set->models);
	TAILQ_INIT(&set->adapters);
}

static void free_adapter(struct adapter *adapter)
{
	for (size_t i = 0; i < adapter->model->n_layers; i++)
		backend_unload_adapter(adapter->model->layers[i].backend, adapter->parts[i]);
	free(adapter);
}

static void free_model(struct model *model)
{
	for (size_t i = 0; i < model->n_layers; i++) {
		struct layer *layer = &model->layers[i];

		backend_unload(layer->backend, layer->weights);
		layer_meter_destroy(&layer->meter);
	}
	free(model->layers);
	free(model->config);
	free(model);
}

/* Adapters are freed first, since they refer to their models. */
void weight_set_clear(struct weight_set *set)
{
	for (struct adapter *adapter = TAILQ_FIRST(&set->adapters), *next; adapter; adapter = next) {
		next = TAILQ_NEXT(adapter, link);
		free_adapter(adapter);
	}
	for (struct model *model = TAILQ_FIRST(&set->models), *next; model; model = next) {
		next = TAILQ_NEXT(model, link);
		free_model(model);
	}
	weight_set_init(set);
}

/* ---- Coming and going ---- */

void weight_set_tally(const struct weight_set *set, struct occupancy sums[MAX_DEVICES])
{
	const struct adapter *adapter;
	const struct model *model;

	TAILQ_FOREACH (model, &set->models, link)
		for (size_t i = 0; i < model->n_layers; i++)
			sums[model->layers[i].device].weights += model->layers[i].weights->bytes;
	TAILQ_FOREACH (adapter, &set->adapters, link)
		for (size_t i = 0; i < adapter->model->n_layers; i++)
			sums[adapter->model->layers[i].device].adapters +=
				adapter->parts[i] ? adapter->parts[i]->bytes : 0;
}

void catalog_init(struct catalog *catalog, void (*on_unused)(struct catalog *catalog))
{
	*catalog = (struct catalog){ .on_unused = on_unused };
	TAILQ_INIT(&catalog->models);
	weight_set_init(&catalog->unused);
}

enum layer_mode model_layer_mode(const struct model *model)
{
	switch (model->options.activations) {
	case ACTIVATIONS_AUTO:
		return model_config_is_gguf(model->config) ? LAYER_QUANTIZED_ACTIVATIONS : LAYER_EXACT;
	case ACTIVATIONS_QUANTIZED:
		return LAYER_QUANTIZED_ACTIVATIONS;
	case ACTIVATIONS_BF16:
		return LAYER_BF16_ACTIVATIONS;
	default:
		return LAYER_EXACT;
	}
}

/* The identities cover the rest of what a client was told when it opened the model. */
static bool serves_the_same(const struct model *a, const struct model *b)
{
	if (a->n_layers != b->n_layers || model_layer_mode(a) != model_layer_mode(b))
		return false;
	for (size_t i = 0; i < a->n_layers; i++) {
		const struct layer *x = &a->layers[i], *y = &b->layers[i];

		if (x->number != y->number || x->device != y->device || x->identity != y->identity ||
		    x->fingerprint != y->fingerprint || x->experts_digest != y->experts_digest)
			return false;
	}
	return true;
}

/* Gives each model and adapter of a set the handle of the one that it is about to replace, if no client could tell
 * the two apart. */
static void pass_on_handles(const struct catalog *catalog, struct weight_set *set)
{
	struct adapter *adapter;
	struct model *model;

	TAILQ_FOREACH (model, &set->models, link) {
		const struct model *old = models_find(&catalog->models, model->entry.source.name);

		if (old && serves_the_same(old, model))
			model->entry.handle = old->entry.handle;
	}
	TAILQ_FOREACH (adapter, &set->adapters, link) {
		if (adapter->owner || catalog_find_handle(catalog, adapter->model->entry.handle, &model, NULL) < 0)
			continue;

		const struct adapter *old = adapters_find(&model->adapters, adapter->entry.source.name);
		if (old && old->identity == adapter->identity && old->fingerprint == adapter->fingerprint)
			adapter->entry.handle = old->entry.handle;
	}
}

static void enlist(struct catalog *catalog, struct catalog_entry *entry)
{
	entry->serial = ++catalog->last_serial;
	if (!entry->handle)
		entry->handle = entry->serial;
	entry->references++;
}

static void add_model(struct catalog *catalog, struct model *model)
{
	struct model *old = models_find(&catalog->models, model->entry.source.name);

	enlist(catalog, &model->entry);
	if (!old) {
		TAILQ_INSERT_TAIL(&catalog->models, model, link);
		return;
	}
	memcpy(model->outcomes, old->outcomes, sizeof old->outcomes);
	model->meter = old->meter;
	TAILQ_INSERT_BEFORE(old, model, link);
	catalog_remove_model(catalog, old);
}

static struct adapters *list_of(const struct adapter *adapter)
{
	return adapter->owner ? &adapter->model->uploads : &adapter->model->adapters;
}

static void add_adapter(struct catalog *catalog, struct adapter *adapter)
{
	struct adapter *old;

	if (adapter->owner)
		model_find_adapter_handle(adapter->model, adapter->entry.handle, adapter->owner, &old, NULL);
	else
		old = adapters_find(&adapter->model->adapters, adapter->entry.source.name);
	enlist(catalog, &adapter->entry);
	adapter->model->entry.references++;
	TAILQ_INSERT_TAIL(list_of(adapter), adapter, link);
	LIST_INSERT_HEAD(&adapter->model->adapter_buckets[adapter->entry.handle % ADAPTER_BUCKETS], adapter,
			 bucket_link);
	if (old)
		catalog_remove_adapter(catalog, old);
}

void catalog_add(struct catalog *catalog, struct weight_set *set)
{
	pass_on_handles(catalog, set);
	for (struct model *model; (model = TAILQ_FIRST(&set->models));) {
		TAILQ_REMOVE(&set->models, model, link);
		add_model(catalog, model);
	}
	for (struct adapter *adapter; (adapter = TAILQ_FIRST(&set->adapters));) {
		TAILQ_REMOVE(&set->adapters, adapter, link);
		add_adapter(catalog, adapter);
	}
}

static void announce_removal(struct catalog *catalog, const struct catalog_entry *entry)
{
	if (catalog->on_removed)
		catalog->on_removed(catalog, entry);
}

void catalog_remove_model(struct catalog *catalog, struct model *model)
{
	while (!TAILQ_EMPTY(&model->adapters))
		catalog_remove_adapter(catalog, TAILQ_FIRST(&model->adapters));
	while (!TAILQ_EMPTY(&model->uploads))
		catalog_remove_adapter(catalog, TAILQ_FIRST(&model->uploads));
	announce_removal(catalog, &model->entry);
	TAILQ_REMOVE(&catalog->models, model, link);
	catalog_put_model(catalog, model);
}

void catalog_remove_adapter(struct catalog *catalog, struct adapter *adapter)
{
	announce_removal(catalog, &adapter->entry);
	TAILQ_REMOVE(list_of(adapter), adapter, link);
	LIST_REMOVE(adapter, bucket_link);
	catalog_put_adapter(catalog, adapter);
}

void catalog_remove_uploads(struct catalog *catalog, const struct adapter_owner *owner)
{
	struct model *model;

	TAILQ_FOREACH (model, &catalog->models, link) {
		for (struct adapter *adapter = TAILQ_FIRST(&model->uploads), *next; adapter; adapter = next) {
			next = TAILQ_NEXT(adapter, link);
			if (adapter->owner == owner)
				catalog_remove_adapter(catalog, adapter);
		}
	}
}

void catalog_put_model(struct catalog *catalog, struct model *model)
{
	if (!model || --model->entry.references)
		return;
	TAILQ_INSERT_TAIL(&catalog->unused.models, model, link);
	catalog->on_unused(catalog);
}

void catalog_put_adapter(struct catalog *catalog, struct adapter *adapter)
{
	if (!adapter || --adapter->entry.references)
		return;
	TAILQ_INSERT_TAIL(&catalog->unused.adapters, adapter, link);
	if (adapter->owner)
		adapter->owner->on_unused(adapter->owner, adapter);
	catalog_put_model(catalog, adapter->model);
	catalog->on_unused(catalog);
}

/* ---- Finding ---- */

struct model *models_find(const struct models *models, const char *name)
{
	struct model *model;

	TAILQ_FOREACH (model, models, link)
		if (strcmp(model->entry.source.name, name) == 0)
			break;
	return model;
}

struct adapter *adapters_find(const struct adapters *adapters, const char *name)
{
	struct adapter *adapter;

	TAILQ_FOREACH (adapter, adapters, link)
		if (strcmp(adapter->entry.source.name, name) == 0)
			break;
	return adapter;
}

int catalog_find_name(const struct catalog *catalog, const char *name, struct model **ret, struct error *err)
{
	struct model *model = TAILQ_FIRST(&catalog->models);
	struct name_list names = { "" };

	if (!model)
		return error_because(err, -ENOENT, REASON_NO_MODEL,
				     "the daemon serves no model; `moectl load DIR` adds one");
	*ret = *name || TAILQ_NEXT(model, link) ? models_find(&catalog->models, name) : model;
	if (*ret)
		return 0;
	TAILQ_FOREACH (model, &catalog->models, link)
		name_list_add(&names, model->entry.source.name);
	if (!*name)
		return error_because(err, -ENOENT, REASON_NO_MODEL, "name a model; the daemon serves %s", names.text);
	return error_because(err, -ENOENT, REASON_NO_MODEL, "there is no model '%.*s'; the daemon serves %s",
			     SOURCE_NAME_SIZE, name, names.text);
}

int catalog_find_handle(const struct catalog *catalog, uint64_t handle, struct model **ret, struct error *err)
{
	TAILQ_FOREACH (*ret, &catalog->models, link)
		if ((*ret)->entry.handle == handle)
			return 0;
	return error_because(err, -ESTALE, REASON_STALE_MODEL,
			     "model handle %" PRIu64 " is stale: open the model again", handle);
}

static int compare_number(const void *key, const void *layer)
{
	uint64_t wanted = *(const uint64_t *)key, number = ((const struct layer *)layer)->number;

	return (wanted > number) - (wanted < number);
}

int model_find_layer(struct model *model, uint64_t number, struct layer **ret, struct error *err)
{
	*ret = bsearch(&number, model->layers, model->n_layers, sizeof *model->layers, compare_number);
	if (*ret)
		return 0;
	return error_because(err, -ENOENT, REASON_NO_LAYER,
			     "layer %" PRIu64 " of %s is not served; its %zu MoE layers here run from %u to %u", number,
			     model->entry.source.name, model->n_layers, model->layers[0].number,
			     model->layers[model->n_layers - 1].number);
}

int model_find_adapter_name(struct model *model, const char *name, struct adapter **ret, struct error *err)
{
	struct name_list names = { "" };
	const struct adapter *adapter;

	*ret = adapters_find(&model->adapters, name);
	if (*ret)
		return 0;
	TAILQ_FOREACH (adapter, &model->adapters, link)
		name_list_add(&names, adapter->entry.source.name);
	return error_because(err, -ENOENT, REASON_NO_ADAPTER, "%s has no adapter '%.*s'; it has %s",
			     model->entry.source.name, SOURCE_NAME_SIZE, name,
			     *names.text ? names.text : "none, and `moectl load --adapter NAME=DIR` adds one");
}

int model_find_adapter_handle(struct model *model, uint64_t handle, const struct adapter_owner *asker,
			      struct adapter **ret, struct error *err)
{
	LIST_FOREACH (*ret, &model->adapter_buckets[handle % ADAPTER_BUCKETS], bucket_link)
		if ((*ret)->entry.handle == handle && (!(*ret)->owner || (*ret)->owner == asker))
			return 0;
	return error_because(err, -ESTALE, REASON_STALE_ADAPTER,
			     "adapter handle %" PRIu64 " is stale, or not of %s: open the adapter again, or upload it",
			     handle, model->entry.source.name);
}
