/* Counts how often one client's rows have gone to each expert of each model. The counts go by the model's handle, so
 * they outlive a load of the same weights. */
#pragma once

#include "daemon/catalog/catalog.h"

/* This starts zeroed. */
struct expert_counts {
	LIST_HEAD(, model_counts) models;
	bool has_gaps; /* Memory was too short to count some rows. The next reset ends this. */
};

void expert_counts_free(struct expert_counts *counts);

/* Counts a segment that has run and has no bad id. */
void expert_counts_add(struct expert_counts *counts, const struct catalog *catalog, const struct layer *layer,
		       const struct segment *segment);

/* Returns the counts of one layer after another and their number, which is 0 if the client has used none. */
uint64_t *expert_counts_of(const struct expert_counts *counts, const struct model *model, size_t *ret_n);

void expert_counts_reset(struct expert_counts *counts, const struct model *model);
