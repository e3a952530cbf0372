/* Which tactics a model's layers use, where the back end has a choice. One layer is tried for all of its kind. */
#pragma once

#include "common/json.h"
#include "daemon/catalog/load.h"

/* Sets each layer's tactics, before its weights are loaded. They come from the cache or, if load->may_profile, from new
 * trials. Without either, mma-sync serves, so this fails only if the load is cancelled. */
int tuning_choose(struct load *load, struct model *model, struct error *err);

/* For a layer whose weights have just been loaded. */
int tuning_apply(struct layer *layer, struct error *err);

/* What new trials of models in service have shown. Starts zeroed; free() the items. */
struct tuning_results {
	size_t count;
	struct tuning_result {
		struct model *model;
		const struct layer *layer; /* the first of its kind */
		struct trial trials[TACTIC_COUNT];
	} * items;
};

int tuning_try(struct load *load, struct model *model, struct tuning_results *results, struct error *err);

/* A layer keeps its bits. Tactics that would change them wait for its next load. */
int tuning_adopt(const struct tuning_results *results, struct error *err);

void tuning_describe(json_object *list, const struct tuning_results *results, uint32_t max_rows);
