/* One validation of descriptions for every back end, so that all accept the same layers and refuse in the same words.
 */
#pragma once

#include "kernels/layer.h"

/* The limit on either dimension of a matrix. It keeps every size far from overflow; published models stay under
 * 2^15. */
#define LAYER_MAX_WIDTH (1U << 20)

/* What is kept of a layer in order to check its requests, batches and adapters. */
struct layer_sizes {
	uint32_t hidden, expert_hidden;
	uint32_t experts, top_k;
	uint32_t width;		   /* Width of a routed expert; 0 if the layer does not hold its routed experts. */
	uint32_t shared_width;	   /* Width of the shared expert; 0 if there is none. */
	uint32_t vocabulary;	   /* Number of token ids; 0 unless the layer is hash-routed. */
	uint32_t identity_experts; /* The last so many of `experts` return their input. */
	bool gated;
};

static inline uint32_t experts_with_weights(const struct layer_sizes *sizes)
{
	return sizes->experts - sizes->identity_experts;
}

struct layer_sizes layer_sizes(const struct layer_desc *desc);

/* These return -EINVAL if a description breaks a rule of layer.h or matrices.h. Whatever steers addressing is checked,
 * input_order and token_experts included. They read no weights and no scales. */
int layer_check(const struct layer_desc *desc, struct error *err);
int adapter_check(const struct layer_sizes *layer, const struct adapter_desc *desc, struct error *err);
