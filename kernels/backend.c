/* What all back ends share. */
#include "kernels/backend.h"

#include <inttypes.h>

void backend_close(struct backend *backend, struct context *context)
{
	if (context)
		context->ops->close(context);
	if (backend)
		backend->ops->close(backend);
}

int backend_load(struct backend *backend, struct context *context, const struct layer_desc *desc,
		 struct backend_layer **ret, struct error *err)
{
	struct device *device = backend->device;
	struct backend_layer *layer;
	struct backend_need need;
	struct memory image;

	int r = backend->ops->measure(backend, desc, &need, err);
	if (r == 0 && (r = device->ops->allocate(device, need.image, &image, err)) < 0)
		error_prefix(err, "no room for the weights");
	if (r != 0)
		return r;
	r = backend->ops->load(backend, desc, &image, &layer, err);
	if (r < 0) {
		device->ops->release(device, &image);
	} else if ((r = context->ops->reserve(context, layer, err)) < 0) {
		error_prefix(err, "no room for the scratch memory of batches of %u rows", layer->max_rows);
		backend_unload(backend, layer);
	} else {
		*ret = layer;
	}
	return r;
}

void backend_unload(struct backend *backend, struct backend_layer *layer)
{
	if (!layer)
		return;
	backend->device->ops->release(backend->device, &layer->image);
	backend->ops->unload(backend, layer);
}

int backend_load_adapter(struct backend *backend, const struct backend_layer *layer, const struct adapter_desc *desc,
			 struct backend_adapter **ret, struct error *err)
{
	struct device *device = backend->device;
	struct memory image;

	int r = adapter_check(&layer->sizes, desc, err);
	if (r == 0 &&
	    (r = device->ops->allocate(device, backend->ops->measure_adapter(backend, layer, desc), &image, err)) < 0)
		error_prefix(err, "no room for the adapter's weights");
	if (r == 0 && (r = backend->ops->load_adapter(backend, layer, desc, &image, ret, err)) < 0)
		device->ops->release(device, &image);
	return r;
}

void backend_unload_adapter(struct backend *backend, struct backend_adapter *adapter)
{
	if (!adapter)
		return;
	backend->device->ops->release(backend->device, &adapter->image);
	backend->ops->unload_adapter(backend, adapter);
}

int backend_refuse_tactics(struct backend *backend, struct backend_layer *layer, const struct tactic_choice *choice,
			   struct error *err)
{
	return error_set(err, -ENOTSUP, "there are no tactics to choose from on %s", backend->description);
}

static int check_segment(struct segment *segment, const struct layer_sizes *sizes, struct error *err)
{
	if (op_check((int)segment->op, segment->top_k, sizes, err) < 0)
		return -EINVAL;
	if (segment->rows == 0)
		return error_set(err, -EINVAL, "a segment has 0 rows");
	if (op_use(segment->op, TENSOR_TOKEN_IDS, sizes) == USE_READ && !dtype_is_integer(segment->token_ids.dtype))
		return error_set(err, -EINVAL, "a hash-routed layer needs token ids");
	return 0;
}

int batch_check(const struct batch *batch, struct error *err)
{
	const struct backend_layer *layer = batch->layer;
	uint64_t rows = 0, slots = 0;

	if (batch->n_segments < 1 || batch->n_segments > BATCH_MAX_SEGMENTS)
		return error_set(err, -EINVAL, "a batch has %zu segments, not 1 to %d", batch->n_segments,
				 BATCH_MAX_SEGMENTS);
	for (struct segment *segment = batch->segments; segment < batch->segments + batch->n_segments; segment++) {
		int r = check_segment(segment, &layer->sizes, err);
		if (r < 0)
			return r;
		rows += segment->rows;
		slots += (uint64_t)segment->rows * segment->top_k;
	}
	if (rows > layer->max_rows || slots > layer->max_slots)
		return error_set(err, -EINVAL,
				 "a batch has %" PRIu64 " rows and %" PRIu64 " slots; the limits are %u and %u", rows,
				 slots, layer->max_rows, layer->max_slots);
	return 0;
}

int context_run(struct context *context, const struct backend_layer *layer, struct segment *segments, size_t n_segments,
		struct error *err)
{
	struct batch batch = { layer, segments, n_segments };

	int r = batch_check(&batch, err);
	if (r == 0)
		r = context->ops->enqueue(context, &batch, ALL_STAGES, err);
	return r < 0 ? r : context->ops->wait(context, err);
}
