#include "kernels/cuda/layer.h"

int cuda_scratch_clear(const struct cuda_scratch *scratch, CUstream stream, struct error *err)
{
	return CUDA_CALL(err, MemsetD8Async, scratch->device.address, 0, SCRATCH_COUNTS_BYTES, stream);
}

int cuda_layer_plan(struct cuda_layer *layer, const struct layer_desc *desc, uint32_t max_rows, struct error *err)
{
	int r = shape_of(desc, &layer->weights.shape, err);
	if (r == 0)
		r = plan_scratch(&layer->weights.shape, max_rows, layer_slots_per_row(desc), &layer->layout, err);
	if (r != 0)
		return r;
	layer->base = (struct backend_layer){ .sizes = layer_sizes(desc), max_rows, layer->layout.max_slots };
	return cuda_weights_measure(&layer->weights, desc, &layer->base.bytes, err);
}

void cuda_layer_use(struct cuda_layer *layer, struct tactic_choice choice)
{
	for (uint32_t range = 0; range < TACTIC_RANGES; range++)
		layer->tactics[range] = choice.of_range[range];
}

int cuda_layer_load(struct cuda_layer *layer, const struct gpu *gpu, struct cuda_scratch *scratch,
		    const struct layer_desc *desc, uint32_t max_rows, struct error *err)
{
	int r = cuda_layer_plan(layer, desc, max_rows, err);
	if (r == 0)
		r = gpu_alloc(layer->layout.device.bytes, &scratch->device, err);
	if (r == 0)
		r = cuda_scratch_clear(scratch, gpu->streams.main, err);
	if (r == 0)
		r = gpu_alloc_pinned(layer->layout.pinned.bytes, &scratch->pinned, err);
	if (r == 0)
		r = gpu_alloc(layer->base.bytes, &layer->base.image, err);
	return r < 0 ? r : cuda_weights_load(&layer->weights, gpu, desc, &layer->base.image, err);
}

void cuda_layer_free(const struct cuda_layer *layer, const struct cuda_scratch *scratch)
{
	gpu_free(&layer->base.image);
	gpu_free(&scratch->device);
	gpu_free(&scratch->pinned);
}
