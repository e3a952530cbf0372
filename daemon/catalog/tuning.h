/* Chooses the tactics of a model's layers, where the back end has a choice. One layer is tried for all of its kind. */
#pragma once

#include "common/json.h"
#include "daemon/catalog/load.h"

/* Sets each layer's tactics, before its weights are loaded. They come from the cache or, if load->may_profile, from new
 * trials. Without either, mma-sync serves, so this fails only if the load is cancelled. */
int tuning_choose(struct load *load, struct model *model, struct error *err);

/* Gives the back end the tactics of a layer whose weights have just been loaded. */
int tuning_apply(struct layer *layer, struct error *err);

/* Holds what new trials of served models have shown. It starts zeroed, and the caller frees the items. */
struct tuning_results {
	size_t count;
	struct tuning_result {
		struct model *model;
		const struct layer *layer; /* the first of its kind */
		struct trial trials[TACTIC_COUNT];
	} * items;
};

int tuning_try(struct load *load, struct model *model, struct tuning_results *results, struct error *err);

/* Switches the layers to the best tactics that give the same outputs. Tactics that round differently take over at the
 * model's next load. */
int tuning_adopt(const struct tuning_results *results, struct error *err);

void tuning_describe(json_object *list, const struct tuning_results *results, uint32_t max_rows);
