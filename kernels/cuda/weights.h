/* A layer's weights, or an adapter's, resident on the GPU in one allocation. Every pointer is a device address. */
#pragma once

#include "kernels/check.h"
#include "kernels/cuda/projection.h"

struct mlp {
	struct projection gate; /* only if it cannot be a part of `up` */
	struct projection up, down;
	const float *pre_norm, *post_norm;
};

struct weights {
	struct shape shape;
	struct layer_sizes sizes;
	struct routing_rule rule;
	struct activation activation;
	float norm_epsilon;
	const float *router, *logit_bias; /* with one more row for a shared gate; an absent bias is all zeros */
	const float *router_norm;
	struct mlp routed, shared;
	struct projection to_latent, from_latent;
	struct allocation allocation;
};

/* `shape` is shape_of(desc). A failure leaves nothing to free. */
int cuda_weights_load(struct weights *weights, const struct gpu *gpu, const struct layer_desc *desc,
		      const struct shape *shape, struct error *err);
void cuda_weights_free(const struct weights *weights);
int cuda_weights_measure(const struct layer_desc *desc, const struct shape *shape, uint64_t *ret_bytes,
			 struct error *err);

struct cuda_adapter {
	struct backend_adapter base;
	const struct device_adapter *device;
	uint32_t ranks[TARGET_COUNT]; /* as there */
	struct allocation allocation;
};

/* Likewise. */
int cuda_adapter_load(struct cuda_adapter *adapter, const struct gpu *gpu, const struct weights *weights,
		      const struct adapter_desc *desc, struct error *err);
void cuda_adapter_free(const struct cuda_adapter *adapter);
