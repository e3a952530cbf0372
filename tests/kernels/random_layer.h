/* Random layers and adapters, the same on every machine for a given seed. They abort if memory runs out. */
#pragma once

#include "kernels/layer.h"
#include "tests/kernels/random_matrices.h"

struct random_layer_options {
	uint32_t hidden, width, experts, top_k;
	enum dtype dtype;      /* of every matrix that is not quantized; BF16 by default */
	uint32_t shared_width; /* 0 for no shared expert */
	bool shared_gate;
	bool biases; /* on the logits and on every expert matrix */
	bool select_bias;
	uint64_t seed;

	enum activation_kind activation;
	bool expert_scale;
	bool norms; /* every one that the layer can have */
	uint32_t latent, vocabulary;
	uint32_t identity_experts; /* the last so many of `experts` */

	/* For every matrix but the router's. They take turns along each stack, and each stack starts one further on. */
	const struct random_format *formats;
	size_t n_formats;
};

/* By default the layer has plain SwiGLU and a renormalised softmax router without groups; change its fields as you
 * like. Inputs of variance 1 give logits and pre-activations of variance 1. Matrices are computed as they are read, so
 * even a huge layer takes no memory. */
struct layer_desc *random_layer_create(const struct random_layer_options *options);
void random_layer_free(struct layer_desc *layer);

/* For further parts that are to live as long as the layer. */
struct random_pool *random_layer_pool(struct layer_desc *layer);

struct random_adapter_options {
	struct random_ranks {
		uint32_t gate, up, down; /* 0 for no update. Ignored where the layer has no such matrix */
	} routed, shared;
	enum dtype dtype; /* BF16 by default */
	bool mixed;	  /* instead, each A and each B has a random dtype */
	bool gaps;	  /* every third matrix of a stack has a factor of 0 */
	bool fused;	  /* gate and up, which must have one rank, share their A */
	uint64_t seed;
};

/* Each update is about half the size of its matrix's own output, and has its own factor. */
struct adapter_desc *random_adapter_create(const struct layer_desc *layer,
					   const struct random_adapter_options *options);
void random_adapter_free(struct adapter_desc *adapter);

/* For an adapter that updates every matrix alike. */
static inline struct random_adapter_options random_adapter_of_rank(uint32_t rank, uint64_t seed)
{
	return (struct random_adapter_options){ { rank, rank, rank }, { rank, rank, rank }, .seed = seed };
}
