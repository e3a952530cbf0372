/* Checks that what a load has opened fits its devices, and chooses a layer to move if it does not. */
#pragma once

#include "daemon/catalog/catalog.h"

/* Returns what the set will take of one device, going by the measurements of its layers. */
struct occupancy fit_need(const struct weight_set *set, size_t device);

/* If the first device would be fuller than `auto` allows, this finds the last layer that may move to the CPU. Otherwise
 * *ret_layer is NULL. */
int fit_find_excess(const struct weight_set *set, const struct devices *devices, struct model **ret_model,
		    struct layer **ret_layer, struct error *err);

/* Fails if the set does not fit, with a message that says what is needed and what is free. */
int fit_check(const struct weight_set *set, const struct devices *devices, struct error *err);

/* Logs which of a model's layers are where. */
void fit_log_split(const struct model *model, const struct devices *devices);
