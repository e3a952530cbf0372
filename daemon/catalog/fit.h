/* Whether what a load has opened fits its devices, and which layer to move if it does not. */
#pragma once

#include "daemon/catalog/catalog.h"

/* What the set will take of one device, by its layers' measurements. */
struct occupancy fit_need(const struct weight_set *set, size_t device);

/* Finds the last layer that may leave home, if home would be fuller than `auto` should make it. Otherwise *ret_layer is
 * NULL. */
int fit_find_excess(const struct weight_set *set, const struct devices *devices, struct model **ret_model,
		    struct layer **ret_layer, struct error *err);

/* Fails with the numbers. */
int fit_check(const struct weight_set *set, const struct devices *devices, struct error *err);

/* Logs which of a model's layers are where. */
void fit_log_split(const struct model *model, const struct devices *devices);
