#include "kernels/cuda/description.h"

#include <stdlib.h>

#include "kernels/cuda/layer.h"

_Static_assert(MAX(sizeof(struct cuda_layer), sizeof(struct cuda_adapter)) <=
		       sizeof((struct image_description *)0)->weights,
	       "either struct fits");

void cuda_describe_layer(const struct backend_layer *layer, struct image_description *ret)
{
	const struct cuda_layer *own = cuda_layer_of(layer);
	struct cuda_layer copy;

	memset(&copy, 0, sizeof copy);
	copy.base = own->base;
	copy.base.image = (struct memory){ 0 };
	copy.weights = own->weights;
	for (uint32_t range = 0; range < TACTIC_RANGES; range++)
		copy.tactics[range] = own->tactics[range];
	*ret = (struct image_description){ layer->image.size, CUDA_VERSION };
	memcpy(ret->weights, &copy, sizeof copy);
}

void cuda_describe_adapter(const struct backend_adapter *adapter, struct image_description *ret)
{
	struct cuda_adapter copy = *container_of(adapter, struct cuda_adapter, base);

	copy.base.image = (struct memory){ 0 };
	*ret = (struct image_description){ adapter->image.size, CUDA_VERSION };
	memcpy(ret->weights, &copy, sizeof copy);
}

int cuda_attach(const struct image_description *description, bool is_adapter, uint64_t address, void **ret,
		struct error *err)
{
	const size_t size = is_adapter ? sizeof(struct cuda_adapter) : sizeof(struct cuda_layer);

	if (description->toolkit != CUDA_VERSION)
		return error_set(err, -ENOTSUP, "the daemon's kernels are compiled by CUDA %u, and the client's by %d",
				 description->toolkit, CUDA_VERSION);
	*ret = malloc(size);
	if (!*ret)
		return error_no_memory(err);
	memcpy(*ret, description->weights, size);

	struct memory *image =
		is_adapter ? &((struct backend_adapter *)*ret)->image : &((struct backend_layer *)*ret)->image;
	*image = (struct memory){ address, description->image_size, MEMORY_CUDA_VMM };
	return 0;
}
