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
	double *probability;	 /* [n_experts]: each row's scores, normalised to add up to 1 */
	double squared_logsumexp;
};

struct routing_report {
	uint32_t most_loaded, least_loaded; /* the lowest id on a tie */
	double imbalance;		    /* population standard deviation over mean; 0 if nothing was routed */
	const char *level;
	double chance_imbalance; /* the root mean square of the imbalance if as many rows were routed at random */
	double load_balance_loss, z_loss; /* NaN if no row was scored */
};

/* Returns NULL if memory is short. Release it with free(). */
struct routing_tally *routing_tally_new(uint32_t n_experts);

void routing_tally_clear(struct routing_tally *tally);
void routing_tally_add(struct routing_tally *sum, const struct routing_tally *part);

/* These take a segment that has run, each of whose used_ids is EXPERT_NONE or within the layer. */
void routing_tally_load(struct routing_tally *tally, const struct segment *segment);
void routing_tally_health(struct routing_tally *tally, const struct segment *segment);

struct routing_report routing_report(const struct routing_tally *tally, double alpha);
