#include "kernels/cuda/context.h"

#include <stdlib.h>

#include "kernels/cuda/guards.h"
#include "kernels/scratch.h"

struct cuda_context {
	struct context base;
	struct gpu gpu; /* This is a copy of the device's, with streams of its own. */
	struct scratch on_device, pinned;

	/* These belong to the batch that is running. */
	struct cuda_scratch scratch;
	struct cuda_batch batch;
	uint64_t size; /* This is its rows plus its slots. */
	bool is_finishing;

	bool counts_are_clear; /* The last batch ran to its end, in the scratch memory that is still in use. */
};

static struct cuda_context *context_of(struct context *context)
{
	return container_of(context, struct cuda_context, base);
}

static void cuda_close_context(struct context *base)
{
	struct cuda_context *context = context_of(base);

	gpu_enter(&context->gpu, NULL);
	scratch_free(&context->on_device);
	scratch_free(&context->pinned);
	stream_pair_close(&context->gpu.streams);
	free(context);
}

static int cuda_reserve(struct context *base, const struct backend_layer *layer, struct error *err)
{
	const struct scratch_layout *layout = &cuda_layer_of(layer)->layout;
	struct cuda_context *context = context_of(base);

	int r = scratch_reserve(&context->on_device, layout->device.bytes, err);
	base->scratch_bytes = context->on_device.size;
	return r < 0 ? r : scratch_reserve(&context->pinned, layout->pinned.bytes, err);
}

/* The guards are checked around each batch that is the layer's largest so far, which soon becomes rare. */
static int begin(struct cuda_context *context, struct batch *batch, struct error *err)
{
	const struct cuda_layer *layer = cuda_layer_of(batch->layer);
	const uint64_t cleared_size = context->counts_are_clear ? context->scratch.device.size : 0;

	context->counts_are_clear = false;
	context->scratch = (struct cuda_scratch){ *scratch_take(&context->on_device), *scratch_take(&context->pinned) };
	context->size = 0;
	for (size_t i = 0; i < batch->n_segments; i++)
		context->size += (uint64_t)batch->segments[i].rows * (1 + batch->segments[i].top_k);

	int r = cuda_scratch_check(&context->scratch, &layer->layout, err);
	if (r == 0 && context->scratch.device.size != cleared_size)
		r = cuda_scratch_clear(&context->scratch, context->gpu.streams.main, err);
	if (r == 0 && context->size > layer->largest_checked)
		r = guards_fill(&context->gpu, &context->scratch, &layer->layout, err);
	return r < 0 ? r : cuda_batch_begin(&context->batch, &context->gpu, &context->scratch, batch, NULL, err);
}

static int cuda_enqueue(struct context *base, struct batch *batch, unsigned stages, struct error *err)
{
	struct cuda_context *context = context_of(base);

	int r = gpu_enter(&context->gpu, err);
	if (r == 0 && stages & STAGE_ROUTE)
		r = begin(context, batch, err);
	if (r == 0)
		r = cuda_batch_enqueue(&context->batch, stages, err);
	context->is_finishing = r == 0 && stages & STAGE_FINISH;
	return r;
}

static int cuda_wait(struct context *base, struct error *err)
{
	struct cuda_context *context = context_of(base);

	int r = gpu_drain(&context->gpu, gpu_enter(&context->gpu, err), err);
	if (r < 0 || !context->is_finishing)
		return r;

	struct cuda_layer *layer = cuda_layer_of(context->batch.given->layer);

	context->is_finishing = false;
	cuda_batch_collect(&context->batch);
	if (context->size > layer->largest_checked &&
	    (r = guards_check(&context->gpu, &context->scratch, &layer->layout, err)) == 0)
		layer->largest_checked = context->size;
	context->counts_are_clear = r == 0;
	return r;
}

static int cuda_move_rows(struct context *context, const struct row_move *moves, size_t n, struct error *err)
{
	return gpu_move_rows(&context_of(context)->gpu, moves, n, err);
}

int cuda_context_open(struct backend *backend, struct context **ret, struct error *err)
{
	static const struct context_ops ops = { cuda_close_context, cuda_reserve, cuda_enqueue, cuda_wait,
						cuda_move_rows };
	struct device *device = backend->device;
	struct cuda_context *context = malloc(sizeof *context);

	if (!context)
		return error_no_memory(err);
	*context = (struct cuda_context){
		{ &ops }, *device_gpu(device), scratch_new(device, false), scratch_new(device, true)
	};
	context->gpu.streams = (struct stream_pair){ 0 };

	int r = gpu_enter(&context->gpu, err);
	if (r == 0)
		r = stream_pair_open(&context->gpu.streams, err);
	if (r < 0)
		cuda_close_context(&context->base);
	else
		*ret = &context->base;
	return r;
}
