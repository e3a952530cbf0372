#include "daemon/telemetry/expert_counts.h"

#include <stdlib.h>

struct model_counts {
	LIST_ENTRY(model_counts) link;
	uint64_t handle;
	uint64_t counts[];
};

/* All layers of a model have the same number of experts. */
static size_t count_experts(const struct model *model)
{
	return model->n_layers * model->layers->weights->sizes.experts;
}

static struct model_counts *find(const struct expert_counts *counts, const struct model *model)
{
	struct model_counts *entry;

	LIST_FOREACH (entry, &counts->models, link)
		if (entry->handle == model->entry.handle)
			break;
	return entry;
}

/* Forgets the models that are not in the catalog. NULL stands for an empty one. */
static void forget_others(struct expert_counts *counts, const struct catalog *catalog)
{
	struct model *model;

	for (struct model_counts *entry = LIST_FIRST(&counts->models), *next; entry; entry = next) {
		next = LIST_NEXT(entry, link);
		if (!catalog || catalog_find_handle(catalog, entry->handle, &model, NULL) < 0) {
			LIST_REMOVE(entry, link);
			free(entry);
		}
	}
}

void expert_counts_free(struct expert_counts *counts)
{
	forget_others(counts, NULL);
}

void expert_counts_add(struct expert_counts *counts, const struct catalog *catalog, const struct layer *layer,
		       const struct segment *segment)
{
	const struct model *model = layer->model;
	struct model_counts *entry = find(counts, model);

	if (!op_table[segment->op].runs_experts)
		return;
	if (!entry) {
		forget_others(counts, catalog);
		entry = calloc(1, sizeof *entry + count_experts(model) * sizeof *entry->counts);
		if (!entry) {
			counts->has_gaps = true;
			return;
		}
		entry->handle = model->entry.handle;
		LIST_INSERT_HEAD(&counts->models, entry, link);
	}
	routing_count_ids(entry->counts + (size_t)(layer - model->layers) * layer->weights->sizes.experts,
			  segment->used_ids, (size_t)segment->rows * segment->top_k);
}

uint64_t *expert_counts_of(const struct expert_counts *counts, const struct model *model, size_t *ret_n)
{
	struct model_counts *entry = find(counts, model);

	*ret_n = entry ? count_experts(model) : 0;
	return entry ? entry->counts : NULL;
}

void expert_counts_reset(struct expert_counts *counts, const struct model *model)
{
	struct model_counts *entry = find(counts, model);

	if (entry)
		memset(entry->counts, 0, count_experts(model) * sizeof *entry->counts);
	counts->has_gaps = false;
}
