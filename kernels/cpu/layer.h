/* A layer as the CPU back end keeps it: packed for one kernel family, in one image. The image starts with a copy of the
 * struct that describes it, for other processes. */
#pragma once

#include "kernels/backend.h"
#include "kernels/cpu/arrays.h"
#include "kernels/cpu/pack.h"

/* All of it is 0 if there are no such experts. */
struct packed_experts {
	uint32_t count, width, hidden;
	image_offset matrices[N_ROLES]; /* Each has a struct packed for each expert. There may be no gate. */
	image_offset pre_norm, post_norm;
};

struct cpu_layer {
	struct backend_layer base;
	struct pack_target target;
	struct array_shape array_shape;
	struct activation activation, shared_activation;
	bool weigh_inputs;
	bool rules_once; /* One input rule serves every routed gate and up matrix, so a row goes through it only once.
			  */
	float norm_epsilon;
	uint32_t latent;

	/* The rule has only its numbers. Its matrix and logit bias are in `router`, and its other arrays follow that.
	 */
	struct router rule;
	image_offset router, router_norm, select_bias, expert_scale, token_experts;
	struct packed_experts routed, shared;
	image_offset shared_gate, to_latent, from_latent;
};

static inline const void *layer_array(const struct cpu_layer *layer, image_offset array)
{
	return image_at(&layer->base.image, array);
}

/* Checks the description, and fills in the layer's sizes and rules. It allocates nothing. */
int layer_plan(struct cpu_layer *layer, const struct layer_desc *desc, struct pack_target target, struct error *err);

/* Reads and packs the weights of a planned layer into its image. */
int layer_pack(struct cpu_layer *layer, const struct layer_desc *desc, struct team *team, struct error *err);

/* Describes an image that another process has packed, or returns NULL if memory is short. Use free() on it. */
struct backend_layer *layer_attach(const struct memory *image);
