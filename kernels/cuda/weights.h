/* A layer's weights, or an adapter's, packed for the GPU in one image. */
#pragma once

#include "kernels/cuda/projection.h"

struct mlp_weights {
	struct projection gate; /* This is used only if the gate cannot be a part of `up`. */
	struct projection up, down;
	image_offset pre_norm, post_norm;
};

struct weights {
	struct shape shape;
	struct activation activation, shared_activation;
	float norm_epsilon;
	struct routing_rule rule; /* This has only the numbers. Its arrays follow. */
	image_offset select_bias, expert_scale, token_experts;
	image_offset router, logit_bias; /* These have one more row for a shared gate. An absent bias is all zeros. */
	image_offset router_norm;
	struct mlp_weights routed, shared;
	struct projection to_latent, from_latent;
};

/* For both, weights->shape is shape_of(desc) already. */
int cuda_weights_measure(struct weights *weights, const struct layer_desc *desc, uint64_t *ret_bytes,
			 struct error *err);
int cuda_weights_load(struct weights *weights, const struct gpu *gpu, const struct layer_desc *desc,
		      const struct memory *image, struct error *err);

struct cuda_adapter {
	struct backend_adapter base;
	image_offset table; /* This is a struct device_adapter. */
	uint32_t ranks[TARGET_COUNT];
};

uint64_t cuda_adapter_measure(const struct shape *shape, const struct adapter_desc *desc);
int cuda_adapter_load(struct cuda_adapter *adapter, const struct gpu *gpu, const struct shape *shape,
		      const struct adapter_desc *desc, const struct memory *image, struct error *err);
