#include "daemon/catalog/fit.h"

#include "common/log.h"
#include "common/util.h"

#define MIB (1024.0 * 1024.0)

struct occupancy fit_need(const struct weight_set *set, size_t device)
{
	const struct adapter *adapter;
	const struct model *model;
	struct occupancy need = { 0 };

	TAILQ_FOREACH (model, &set->models, link) {
		for (const struct layer *layer = model->layers; layer < model->layers + model->n_layers; layer++) {
			need.weights += layer->device == device ? layer->need.weights : 0;
			need.scratch = MAX(need.scratch, layer->device == device ? layer->need.scratch : 0);
		}
	}
	TAILQ_FOREACH (adapter, &set->adapters, link)
		for (size_t i = 0; i < adapter->model->n_layers; i++)
			need.adapters += adapter->model->layers[i].device == device ? adapter->layer_estimate : 0;
	return need;
}

/* Compares what a load needs on a device with the free memory, and with what a limit leaves. */
struct balance {
	uint64_t weights;
	uint64_t scratch, free; /* a larger scratch is allocated whole, before the old one goes */
	uint64_t growth, allowed;
};

static int weigh(const struct weight_set *set, const struct devices *devices, size_t index, uint64_t limit,
		 struct balance *ret, struct error *err)
{
	const struct served_device *device = &devices->items[index];
	const struct occupancy need = fit_need(set, index), *used = &device->used;
	const bool grows = need.scratch > used->scratch;

	*ret = (struct balance){
		.weights = need.weights + need.adapters,
		.scratch = grows ? need.scratch : 0,
		.growth = grows ? need.scratch - used->scratch : 0,
		.allowed = limit - MIN(limit, used->weights + used->adapters + used->scratch),
	};
	return ret->weights ? device->backend->ops->free_memory(device->backend, &ret->free, err) : 0;
}

static bool is_free(const struct balance *balance)
{
	return balance->weights + balance->scratch <= balance->free;
}

static bool is_allowed(const struct balance *balance)
{
	return balance->weights + balance->growth <= balance->allowed;
}

int fit_is_home_too_full(const struct weight_set *set, const struct devices *devices, struct error *err)
{
	struct balance balance;

	int r = weigh(set, devices, 0, devices->items->fill_to, &balance, err);
	return r < 0 ? r : !is_free(&balance) || !is_allowed(&balance);
}

static int explain_shortage(const struct weight_set *set, const struct served_device *device,
			    const struct balance *balance, struct error *err)
{
	const bool over_budget = !is_allowed(balance);
	struct name_list names = { "" };
	const struct adapter *adapter;
	const struct model *model;

	TAILQ_FOREACH (model, &set->models, link)
		name_list_add(&names, model->entry.source.name);
	TAILQ_FOREACH (adapter, &set->adapters, link)
		name_list_add(&names, adapter->entry.source.name);
	return error_set(
		err, -ENOMEM,
		"%.200s will not fit on %s: it needs %.1f MiB for weights and %.1f MiB for scratch memory, and "
		"%.1f MiB are %s; unload a model first, move layers with --place, or lower --layers or "
		"--max-batch-tokens",
		names.text, device->backend->n_ranks ? "every rank" : device->backend->device->name,
		(double)balance->weights / MIB, (double)(over_budget ? balance->growth : balance->scratch) / MIB,
		(double)(over_budget ? balance->allowed : balance->free) / MIB,
		over_budget ? "left of --gpu-memory" : "free");
}

int fit_check(const struct weight_set *set, const struct devices *devices, struct error *err)
{
	for (size_t i = 0; i < devices->count; i++) {
		struct balance balance;

		int r = weigh(set, devices, i, devices->items[i].budget, &balance, err);
		if (r < 0)
			return r;
		if (!is_free(&balance) || !is_allowed(&balance))
			return explain_shortage(set, &devices->items[i], &balance, err);
	}
	return 0;
}

/* The log uses the form that --place takes. */
void fit_log_split(const struct model *model, const struct devices *devices)
{
	const struct layer *end = model->layers + model->n_layers;
	char text[800];
	size_t used = 0;

	if (devices->count == 1)
		return;
	for (const struct layer *first = model->layers, *last; first < end && used < sizeof text; first = last + 1) {
		char upto[16] = "";

		for (last = first; last + 1 < end && last[1].device == first->device;)
			last++;
		if (last > first)
			snprintf(upto, sizeof upto, "-%u", last->number);
		used += snprintf(text + used, sizeof text - used, "%s%u%s=%s", used ? "," : "", first->number, upto,
				 first->backend->device->name);
	}
	log_info("%s: layers are placed as %s", model->entry.source.name, text);
}
