#include "daemon/catalog/admin_job.h"

#include <stdlib.h>

#include "common/json.h"
#include "daemon/catalog/tuning.h"
#include "daemon/loop/service.h"

struct order *order_new(enum order_kind kind, const struct devices *devices)
{
	struct order *order = calloc(1, sizeof *order);

	if (order) {
		order->kind = kind;
		load_init(&order->change.load, devices);
	}
	return order;
}

void order_free(struct order *order)
{
	source_list_free(&order->sources);
	config_free(&order->config);
	free(order->summary);
	free(order);
}

static int read_model(struct source_list_entry *subject, const char *name, struct error *err)
{
	if ((size_t)snprintf(subject->model, sizeof subject->model, "%s", name) >= sizeof subject->model)
		return error_set(err, -EINVAL, "a name has 1 to %d bytes", SOURCE_NAME_SIZE - 1);
	return 0;
}

/* An unload has no folder, and a model without a name is named after its folder. */
static int read_subject(struct source_list_entry *subject, const Moe__Source *given, bool unload, struct error *err)
{
	subject->is_adapter = *given->adapter != '\0';
	if (unload && *given->folder)
		return error_set(err, -EINVAL, "an unload takes names, and no folder");
	if (unload && !subject->is_adapter && !*given->model)
		return error_set(err, -EINVAL, "name the model or adapter to unload");

	int r = read_model(subject, given->model, err);
	if (r < 0)
		return r;
	return source_init(&subject->source, subject->is_adapter ? given->adapter : given->model,
			   unload ? "-" : given->folder, err);
}

static int read_command(struct order *order, const Moe__Command *command, struct error *err)
{
	switch (command->body_case) {
	case MOE__COMMAND__BODY_LOAD:
		order->kind = ORDER_LOAD;
		return read_subject(&order->subject, command->load, false, err);
	case MOE__COMMAND__BODY_UNLOAD:
		order->kind = ORDER_UNLOAD;
		return read_subject(&order->subject, command->unload, true, err);
	case MOE__COMMAND__BODY_TUNE:
		order->kind = ORDER_TUNE;
		return read_model(&order->subject, command->tune->model, err);
	default:
		return 0;
	}
}

int order_from_command(const Moe__Command *command, const struct devices *devices, struct order **ret,
		       struct error *err)
{
	struct order *order = order_new(ORDER_RELOAD, devices);

	if (!order)
		return error_no_memory(err);
	order->id = command->id;

	int r = read_command(order, command, err);
	if (r < 0)
		order_free(order);
	else
		*ret = order;
	return r;
}

/* ---- Preparing ---- */

static int plan_reload(struct order *order, const struct config *running, struct error *err)
{
	int r = config_read(&order->config, running->argc, running->argv, err);
	if (r < 0)
		return r;
	if (order->config.sources.count == 0 &&
	    running->sources.count) /* the file is more likely cut short than meant */
		return error_set(err, -EINVAL, "%.300s names no model any more; to serve none, unload them or restart",
				 running->file);
	order->change.wanted = &order->config.sources;
	order->change.former = &running->sources;
	order->change.load.options = order->config.loading;
	return 0;
}

static int plan_subject(struct order *order, const struct catalog *catalog, struct error *err)
{
	const struct source_list_entry *subject = &order->subject;
	struct adapter *adapter = NULL;
	struct model *model = NULL;
	int r = 0;

	if (subject->is_adapter || order->kind == ORDER_UNLOAD)
		r = catalog_find_name(catalog, subject->model, &model, err);
	if (r == 0 && subject->is_adapter && order->kind == ORDER_UNLOAD)
		r = model_find_adapter_name(model, subject->source.name, &adapter, err);
	if (r != 0)
		return r;

	if (order->kind == ORDER_UNLOAD) {
		order->change.former = &order->sources;
		order->serial = adapter ? adapter->entry.serial : model->entry.serial;
	} else {
		order->change.wanted = &order->sources;
		order->change.afresh = true;
	}
	return source_list_add(&order->sources, &subject->source, subject->is_adapter ? model->entry.source.name : NULL,
			       err);
}

static json_object *add_name(json_object *list, const char *model, const char *adapter)
{
	json_object *out = json_add(list, NULL, json_object_new_object());

	json_add_text(out, "model", model);
	if (adapter)
		json_add_text(out, "adapter", adapter);
	return out;
}

static char *summarize(const struct order *order, const struct config *running, const struct catalog *catalog)
{
	const struct change *change = &order->change;
	json_object *root = json_start(), *list = json_add(root, "loaded", json_object_new_array());
	const struct adapter *adapter;
	const struct model *model;
	const char *option;

	TAILQ_FOREACH (model, &change->load.loaded.models, link)
		json_add_count(add_name(list, model->entry.source.name, NULL), "weight_bytes", model->entry.bytes);
	TAILQ_FOREACH (adapter, &change->load.loaded.adapters, link)
		json_add_count(add_name(list, adapter->model->entry.source.name, adapter->entry.source.name),
			       "weight_bytes", adapter->entry.bytes);

	list = json_add(root, "unloaded", json_object_new_array());
	source_list_foreach (entry, change->former)
		if (change_removes(change, catalog, entry))
			add_name(list, entry->model, adapter_name_of(entry));

	list = json_add(root, "needs_restart", json_object_new_array());
	for (size_t at = 0;
	     order->kind == ORDER_RELOAD && (option = config_next_fixed_change(running, &order->config, &at));)
		json_add_text(list, NULL, option);
	return json_finish(root);
}

static int tune(struct order *order, const struct config *config, const struct catalog *catalog, struct error *err)
{
	const struct devices *devices = order->change.load.devices;
	const struct backend *backend = devices->items->backend;
	unsigned tactics = 0;
	struct tuning_results results = { 0 };
	struct model *named = NULL, *model;

	for (size_t i = 0; i < devices->count; i++)
		tactics |= devices->items[i].backend->tactics;
	if (backend->n_ranks)
		return error_set(err, -ENOTSUP, "tactics are not tried under --parallel; name one with --tactic");
	if (!tactics)
		return error_set(err, -ENOTSUP, "there are no tactics to choose from on %s: %s", backend->device,
				 backend->description);

	int r = *order->subject.model ? catalog_find_name(catalog, order->subject.model, &named, err) : 0;
	TAILQ_FOREACH (model, &catalog->models, link)
		if (r == 0 && (!named || model == named))
			r = tuning_try(&order->change.load, model, &results, err);
	if (r == 0)
		r = tuning_adopt(&results, err);
	if (r == 0) {
		json_object *root = json_start();

		tuning_describe(json_add(root, "tuned", json_object_new_array()), &results, config->max_batch_tokens);
		r = (order->summary = json_finish(root)) ? 0 : error_no_memory(err);
	}
	free(results.items);
	return r;
}

static int prepare(struct order *order, const struct config *config, const struct catalog *catalog, struct error *err)
{
	struct load *load = &order->change.load;

	load->options = config->loading;
	load->config = config;
	load->may_profile = order->kind == ORDER_START;
	load->report = order->kind == ORDER_START || order->kind == ORDER_RELOAD ? service_progress : service_status;
	if (order->kind == ORDER_TUNE)
		return tune(order, config, catalog, err);

	int r = 0;
	if (order->kind == ORDER_START)
		order->change.wanted = &config->sources;
	else
		r = order->kind == ORDER_RELOAD ? plan_reload(order, config, err) : plan_subject(order, catalog, err);
	if (r == 0)
		r = change_prepare(&order->change, catalog, err);
	if (r == 0 && order->connection && !(order->summary = summarize(order, config, catalog))) {
		weight_set_clear(&load->loaded);
		r = error_no_memory(err);
	}
	return r;
}

void order_prepare(struct order *order, const struct config *config, const struct catalog *catalog)
{
	order->error.code = prepare(order, config, catalog, &order->error);
}
