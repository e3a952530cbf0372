/* From one token's logits to its experts and their weights. */
#pragma once

#include <math.h>

#include "kernels/batch.h"

struct candidate {
	float rank;
	uint32_t id;
};

/* Working memory: each array has an item per expert. */
struct route_scratch {
	float *scores, *ranks;
	struct candidate *groups;
};

struct score_totals {
	double logsumexp; /* of the logits */
	double scores;
};

static inline float sigmoid(float x)
{
	return 1 / (1 + expf(-x));
}

/* A sparse mixer's scores are its softmax here. */
struct score_totals route_score(enum router_score kind, uint32_t n_experts, const float *logits, float *scores);

/* Stores rule->top_k ids and weights, given the scores in scratch->scores. Only hash routing reads `token`. The ids are
 * in range whatever the logits are, or else all EXPERT_BAD_TOKEN. */
void route_row(const struct router *rule, uint32_t n_experts, const float *logits, int64_t token,
	       const struct route_scratch *scratch, int32_t *ids, float *weights);
