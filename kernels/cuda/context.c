#include "kernels/cuda/context.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "kernels/cuda/guards.h"
#include "kernels/scratch.h"

struct cuda_context {
	struct context base;
	struct context_pair *pair;
	struct gpu gpu; /* This is a copy of the device's, with streams of its own. */
	struct scratch pinned;
	atomic_bool is_running; /* It has queued work that it has not waited for. */

	/* These belong to the batch that is running. */
	struct cuda_scratch scratch;
	struct cuda_batch batch;
	uint64_t size; /* This is its rows plus its slots. */
	bool is_guarded, is_finishing;
};

/* A context and its twin never run at the same time, so only what the host reads afterwards is there twice. */
struct context_pair {
	struct cuda_context contexts[2];
	struct scratch on_device;
	uint64_t cleared_size; /* The size of that memory if the last batch leaves its counts zero, and otherwise 0. */
};

static struct cuda_context *context_of(struct context *context)
{
	return container_of(context, struct cuda_context, base);
}

static void cuda_close_context(struct context *base)
{
	struct context_pair *pair = context_of(base)->pair;

	gpu_enter(&pair->contexts->gpu, NULL);
	scratch_free(&pair->on_device);
	for (size_t i = 0; i < ARRAY_SIZE(pair->contexts); i++) {
		scratch_free(&pair->contexts[i].pinned);
		stream_pair_close(&pair->contexts[i].gpu.streams);
	}
	free(pair);
}

static int cuda_reserve(struct context *base, const struct backend_layer *layer, struct error *err)
{
	const struct scratch_layout *layout = &cuda_layer_of(layer)->layout;
	struct context_pair *pair = context_of(base)->pair;

	int r = scratch_reserve(&pair->on_device, layout->device.bytes, err);
	base->scratch_bytes = pair->on_device.size;
	for (size_t i = 0; r == 0 && i < ARRAY_SIZE(pair->contexts); i++)
		r = scratch_reserve(&pair->contexts[i].pinned, layout->pinned.bytes, err);
	return r;
}

/* The GPU waits for the twin's batch. The host does so only if it has to replace the memory that this runs in. */
static int take_scratch(struct cuda_context *context, const struct scratch_layout *layout, struct error *err)
{
	const struct cuda_context *twin = context_of(context->base.twin);
	struct scratch *shared = &context->pair->on_device;
	const bool follows_twin = twin->is_running;

	context->scratch = (struct cuda_scratch){ shared->current, *scratch_take(&context->pinned) };
	if (follows_twin && shared->current.size >= layout->device.bytes)
		return gpu_hand_over(&context->gpu, twin->gpu.streams.main, context->gpu.streams.main, err);

	int r = follows_twin ? stream_drain(twin->gpu.streams.main, 0, err) : 0;
	if (r == 0)
		context->scratch.device = *scratch_take(shared);
	return r;
}

/* The guards are checked around each batch that is the layer's largest so far, which soon becomes rare. */
static int begin(struct cuda_context *context, struct batch *batch, struct error *err)
{
	const struct cuda_layer *layer = cuda_layer_of(batch->layer);
	const uint64_t cleared_size = context->pair->cleared_size;

	context->pair->cleared_size = 0;
	context->size = 0;
	for (size_t i = 0; i < batch->n_segments; i++)
		context->size += (uint64_t)batch->segments[i].rows * (1 + batch->segments[i].top_k);
	context->is_guarded = context->size > layer->largest_checked;

	int r = take_scratch(context, &layer->layout, err);
	if (r == 0)
		r = cuda_scratch_check(&context->scratch, &layer->layout, err);
	if (r == 0 && context->scratch.device.size != cleared_size)
		r = cuda_scratch_clear(&context->scratch, context->gpu.streams.main, err);
	if (r == 0 && context->is_guarded)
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
	if (r == 0 && stages & STAGE_FINISH && context->is_guarded)
		r = guards_fetch(&context->gpu, &context->scratch, context->batch.at, err);
	context->is_running = r == 0;
	context->is_finishing = r == 0 && stages & STAGE_FINISH;
	if (context->is_finishing)
		context->pair->cleared_size = context->scratch.device.size;
	return r;
}

static int cuda_wait(struct context *base, struct error *err)
{
	struct cuda_context *context = context_of(base);

	int r = gpu_drain(&context->gpu, gpu_enter(&context->gpu, err), err);
	context->is_running = false;
	if (r < 0 || !context->is_finishing)
		return r;

	struct cuda_layer *layer = cuda_layer_of(context->batch.given->layer);

	context->is_finishing = false;
	cuda_batch_collect(&context->batch);
	if (context->is_guarded && (r = guards_check(&context->scratch, &layer->layout, err)) == 0)
		layer->largest_checked = context->size;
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
	struct context_pair *pair = calloc(1, sizeof *pair);

	if (!pair)
		return error_no_memory(err);
	pair->on_device = scratch_new(device, false);

	int r = gpu_enter(device_gpu(device), err);
	for (size_t i = 0; i < ARRAY_SIZE(pair->contexts); i++) {
		struct cuda_context *context = &pair->contexts[i];

		context->base = (struct context){ &ops, .twin = &pair->contexts[!i].base };
		context->pair = pair;
		context->gpu = *device_gpu(device);
		context->gpu.streams = (struct stream_pair){ 0 };
		context->pinned = scratch_new(device, true);
		if (r == 0)
			r = stream_pair_open(&context->gpu.streams, err);
	}
	if (r < 0)
		cuda_close_context(&pair->contexts->base);
	else
		*ret = &pair->contexts->base;
	return r;
}
