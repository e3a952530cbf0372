/* Checks that what a load has opened fits its devices. */
#pragma once

#include "daemon/catalog/catalog.h"

/* Returns what the set will take of one device, going by the measurements of its layers. */
struct occupancy fit_need(const struct weight_set *set, size_t device);

/* Returns 1 if the set would make the first device fuller than `auto` allows, and 0 if not. */
int fit_is_home_too_full(const struct weight_set *set, const struct devices *devices, struct error *err);

/* Fails if the set does not fit, with a message that says what is needed and what is free. */
int fit_check(const struct weight_set *set, const struct devices *devices, struct error *err);

/* Logs which of a model's layers are where. */
void fit_log_split(const struct model *model, const struct devices *devices);
