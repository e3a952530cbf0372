#include "daemon/catalog/admin_job.h"

#include <stdlib.h>

#include "common/json.h"
#include "daemon/catalog/tuning.h"
#include "daemon/loop/service.h"

void admin_job_free(struct admin_job *job)
{
	source_list_free(&job->sources);
	config_free(&job->config);
	free(job->summary);
	free(job);
}

static int plan_reload(struct admin_job *job, const struct config *running, struct error *err)
{
	int r = config_read(&job->config, running->argc, running->argv, err);
	if (r < 0)
		return r;
	if (job->config.sources.count == 0 && running->sources.count) /* the file is more likely cut short than meant */
		return error_set(err, -EINVAL, "%.300s names no model any more; to serve none, unload them or restart",
				 running->file);
	job->change.wanted = &job->config.sources;
	job->change.former = &running->sources;
	job->change.load.options = job->config.loading;
	return 0;
}

static int plan_subject(struct admin_job *job, const struct catalog *catalog, struct error *err)
{
	const struct source_list_entry *subject = &job->request.subject;
	struct adapter *adapter = NULL;
	struct model *model = NULL;
	int r = 0;

	if (subject->is_adapter || job->request.kind == ADMIN_UNLOAD)
		r = catalog_find_name(catalog, subject->model, &model, err);
	if (r == 0 && subject->is_adapter && job->request.kind == ADMIN_UNLOAD)
		r = model_find_adapter_name(model, subject->source.name, &adapter, err);
	if (r != 0)
		return r;

	if (job->request.kind == ADMIN_UNLOAD) {
		job->change.former = &job->sources;
		job->serial = adapter ? adapter->entry.serial : model->entry.serial;
	} else {
		job->change.wanted = &job->sources;
		job->change.afresh = true;
	}
	return source_list_add(&job->sources, &subject->source, subject->is_adapter ? model->entry.source.name : NULL,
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

static char *summarize(const struct admin_job *job, const struct config *running, const struct catalog *catalog)
{
	const struct change *change = &job->change;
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
	     job->request.kind == ADMIN_RELOAD && (option = config_next_fixed_change(running, &job->config, &at));)
		json_add_text(list, NULL, option);
	return json_finish(root);
}

static int tune(struct admin_job *job, const struct catalog *catalog, struct error *err)
{
	const struct devices *devices = job->change.load.devices;
	const struct backend *backend = devices->items->backend;
	unsigned tactics = 0;
	struct model *named = NULL;

	for (size_t i = 0; i < devices->count; i++)
		tactics |= devices->items[i].backend->tactics;
	if (backend->n_ranks)
		return error_set(err, -ENOTSUP, "tactics are not tried under --parallel; name one with --tactic");
	if (!tactics)
		return error_set(err, -ENOTSUP, "there are no tactics to choose from on %s: %s", backend->device->name,
				 backend->description);

	int r = *job->request.subject.model ? catalog_find_name(catalog, job->request.subject.model, &named, err) : 0;
	return r < 0 ? r : tuning_run(&job->change.load, catalog, named, &job->summary, err);
}

int admin_job_prepare(struct admin_job *job, const struct config *config, const struct catalog *catalog,
		      struct error *err)
{
	struct load *load = &job->change.load;

	if (job->request.kind == ADMIN_UPLOAD) {
		job->change.upload = job->request.upload;
		return change_prepare(&job->change, catalog, err);
	}
	load->may_profile = job->request.kind == ADMIN_START;
	load->progress.report = job->request.kind == ADMIN_START || job->request.kind == ADMIN_RELOAD ? service_progress
												      : service_status;
	if (job->request.kind == ADMIN_TUNE)
		return tune(job, catalog, err);

	int r = 0;
	if (job->request.kind == ADMIN_START)
		job->change.wanted = &config->sources;
	else
		r = job->request.kind == ADMIN_RELOAD ? plan_reload(job, config, err) : plan_subject(job, catalog, err);
	if (r == 0)
		r = change_prepare(&job->change, catalog, err);
	if (r == 0 && job->request.client && !(job->summary = summarize(job, config, catalog))) {
		weight_set_clear(&load->loaded);
		r = error_no_memory(err);
	}
	return r;
}
