/* Measures how evenly tokens spread over a layer's experts, and how healthy its router is. */
#pragma once

#include <stddef.h>

#include "kernels/batch.h"

/* A tally holds running sums over any number of rows. */
struct routing_tally {
	uint32_t n_experts;
	uint64_t rows;
	uint64_t *counts; /* [n_experts] */

	/* These cover only the rows whose logits were seen and were finite. */
	uint64_t scored_rows;
	uint64_t *scored_counts; /* [n_experts] */
	double *probability;	 /* [n_experts]: sums of the rows' scores, each row normalised to add up to 1. */
	double squared_logsumexp;
};

struct routing_report {
	uint32_t most_loaded, least_loaded; /* Experts with the most and fewest slots; the lowest id wins a tie. */
	/* Population standard deviation of the experts' counts, divided by their mean; 0 if nothing was routed. */
	double imbalance;
	const char *level;
	double chance_imbalance; /* the root mean square of the imbalance if as many rows were routed at random */
	double load_balance_loss, z_loss; /* The router's auxiliary losses; NaN if no row was scored. */
};

/* Returns an empty tally, which the caller frees, or NULL if memory is short. */
struct routing_tally *routing_tally_new(uint32_t n_experts);

void routing_tally_clear(struct routing_tally *tally);
void routing_tally_add(struct routing_tally *sum, const struct routing_tally *part);

/* Adds 1 to the count of each id but EXPERT_NONE. */
void routing_count_ids(uint64_t *counts, const int32_t *ids, size_t n);

/* These add a segment's expert counts, and its router's health. The segment must have run, and each of its used_ids
 * must be EXPERT_NONE or within the layer. */
void routing_tally_load(struct routing_tally *tally, const struct segment *segment);
void routing_tally_health(struct routing_tally *tally, const struct segment *segment);

struct routing_report routing_report(const struct routing_tally *tally, double alpha);
