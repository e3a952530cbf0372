/* Chooses the tactics of a model's layers, where the back end has a choice. One layer is tried for all of its kind. */
#pragma once

#include "daemon/catalog/load.h"

/* Sets each layer's tactics, before its weights are loaded. They come from the cache or, if load->may_profile, from new
 * trials. Without either, mma-sync serves, so this fails only if the load is cancelled. */
int tuning_choose(struct load *load, struct model *model, struct error *err);

/* Gives the back end the tactics of a layer whose weights have just been loaded. */
int tuning_apply(struct layer *layer, struct error *err);

/* Tries the tactics of the served model `named`, or of all if that is NULL, and switches their layers to the best that
 * give the same outputs. Tactics that round differently take over at the model's next load. *ret_summary is JSON, to be
 * released with free(). */
int tuning_run(struct load *load, const struct catalog *catalog, const struct model *named, char **ret_summary,
	       struct error *err);
