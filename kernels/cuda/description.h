/* An image on a GPU does not describe itself, since the host cannot read it. So a process that lends one also sends the
 * struct that does. Both processes are of one build. This header needs none of CUDA's. */
#pragma once

#include "kernels/backend.h"

struct image_description {
	uint64_t image_size;
	uint32_t toolkit; /* The CUDA release that compiled the kernels. Another may round differently. */
	uint8_t weights[4096];
};

/* These may be called while batches run. */
void cuda_describe_layer(const struct backend_layer *layer, struct image_description *ret);
void cuda_describe_adapter(const struct backend_adapter *adapter, struct image_description *ret);

/* Gives the struct backend_layer or backend_adapter of an image that is mapped at `address`. Release it with free(). */
int cuda_attach(const struct image_description *description, bool is_adapter, uint64_t address, void **ret,
		struct error *err);
