#include "daemon/catalog/change.h"

#include "checkpoint/checkpoint.h"
#include "common/log.h"

static bool is_current(const struct change *change, const struct catalog_entry *entry, const struct source *source)
{
	return !change->afresh && strcmp(entry->source.folder, source->folder) == 0 && entry->files_hash &&
	       entry->files_hash == checkpoint_files_hash(source->folder);
}

static bool is_named(const struct change *change, const char *model, const char *adapter)
{
	return source_list_has(change->wanted, model, adapter) || source_list_has(change->former, model, adapter);
}

/* A replacement gets the adapters of the old model too, but for those that the change itself decides on. */
static int plan_model(struct change *change, const struct catalog *catalog, const struct source *source,
		      struct error *err)
{
	const struct model *old = models_find(&catalog->models, source->name);
	const struct adapter *adapter;

	if (old && memcmp(&old->options, &change->load.options, sizeof old->options) == 0 &&
	    is_current(change, &old->entry, source))
		return 0;

	int r = load_add_model(&change->load, source, old, err);
	if (r < 0 || !old)
		return r;
	TAILQ_FOREACH (adapter, &old->adapters, link) {
		if (is_named(change, source->name, adapter->entry.source.name))
			continue;
		r = load_add_adapter(&change->load, TAILQ_LAST(&change->load.loaded.models, models),
				     &adapter->entry.source, err);
		if (r < 0) {
			error_append(err, "; to replace the model without this adapter, unload the adapter first");
			break;
		}
	}
	return r;
}

static int plan_adapter(struct change *change, const struct catalog *catalog, const struct source_list_entry *entry,
			struct error *err)
{
	struct model *model = models_find(&change->load.loaded.models, entry->model);

	int r = model ? 0 : catalog_find_name(catalog, entry->model, &model, err);
	if (r < 0)
		return r;

	const struct adapter *old = adapters_find(&model->adapters, entry->source.name);
	return old && is_current(change, &old->entry, &entry->source)
		       ? 0
		       : load_add_adapter(&change->load, model, &entry->source, err);
}

static int plan_upload(struct change *change, const struct catalog *catalog, struct error *err)
{
	struct model *model;

	int r = catalog_find_handle(catalog, change->upload->model, &model, err);
	return r < 0 ? r : load_add_upload(&change->load, model, change->upload, err);
}

static bool is_dropped(const struct change *change, const char *model, const char *adapter)
{
	return is_named(change, model, adapter) && !source_list_has(change->wanted, model, adapter);
}

static int check_counts(const struct change *change, const struct catalog *catalog, struct error *err)
{
	size_t n_models = 0, n_adapters = 0;
	const struct adapter *adapter;
	const struct model *model;

	source_list_foreach (entry, change->wanted)
		++*(entry->is_adapter ? &n_adapters : &n_models);
	TAILQ_FOREACH (model, &catalog->models, link) {
		const char *name = model->entry.source.name;

		n_models += !is_named(change, name, NULL);
		TAILQ_FOREACH (adapter, &model->adapters, link)
			n_adapters +=
				!is_dropped(change, name, NULL) && !is_named(change, name, adapter->entry.source.name);
	}
	if (n_models > CATALOG_MAX_MODELS)
		return error_set(err, -ENOSPC, "%zu models are over the limit of %d", n_models, CATALOG_MAX_MODELS);
	if (n_adapters > CATALOG_MAX_ADAPTERS)
		return error_set(err, -ENOSPC, "%zu adapters are over the limit of %d", n_adapters,
				 CATALOG_MAX_ADAPTERS);
	return 0;
}

int change_prepare(struct change *change, const struct catalog *catalog, struct error *err)
{
	int r = check_counts(change, catalog, err);

	source_list_foreach (entry, change->wanted)
		if (r == 0 && !entry->is_adapter)
			r = plan_model(change, catalog, &entry->source, err);
	source_list_foreach (entry, change->wanted)
		if (r == 0 && entry->is_adapter)
			r = plan_adapter(change, catalog, entry, err);
	if (r == 0 && change->upload)
		r = plan_upload(change, catalog, err);
	if (r == 0 && change->load.devices)
		r = load_fill(&change->load, err);
	load_close(&change->load);
	if (r < 0)
		weight_set_clear(&change->load.loaded);
	return r;
}

bool change_removes(const struct change *change, const struct catalog *catalog, const struct source_list_entry *entry)
{
	const struct model *model = models_find(&catalog->models, entry->model);

	return model && (!entry->is_adapter || adapters_find(&model->adapters, entry->source.name)) &&
	       is_dropped(change, entry->model, adapter_name_of(entry));
}

static void remove_entry(struct catalog *catalog, const struct source_list_entry *entry)
{
	struct model *model = models_find(&catalog->models, entry->model);

	if (entry->is_adapter) {
		log_info("%s: unloading adapter %s", entry->model, entry->source.name);
		catalog_remove_adapter(catalog, adapters_find(&model->adapters, entry->source.name));
	} else {
		log_info("%s: unloading", entry->model);
		catalog_remove_model(catalog, model);
	}
}

void change_commit(struct change *change, struct catalog *catalog)
{
	source_list_foreach (entry, change->former)
		if (change_removes(change, catalog, entry))
			remove_entry(catalog, entry);
	catalog_add(catalog, &change->load.loaded);
}
