/* A back end around another, which cannot reach clients' buffers because they are those of some other GPU. Rows pass
 * through a stage in pinned host memory; but the CPU works on host buffers where they are. */
#include <stdlib.h>

#include "common/util.h"
#include "kernels/stage.h"

#define TENSOR_ALIGNMENT 64

struct relay_layer {
	struct backend_layer base;
	struct backend_layer *inner;
	struct widths widths;
	struct stage *stage;
};

struct copies {
	size_t count;
	struct row_copy items[BATCH_MAX_SEGMENTS * N_TENSORS];
};

struct relay {
	struct backend base;
	struct backend *home, *inner;
	uint32_t max_rows;
	struct stages stages;

	/* Of the batch that is running. */
	struct segment staged[BATCH_MAX_SEGMENTS];
	struct copies by_gpu[2], by_cpu[2]; /* for each direction */
};

static struct relay *relay_of(struct backend *backend)
{
	return container_of(backend, struct relay, base);
}

static bool inner_is_gpu(const struct relay *relay)
{
	return relay->inner->ops->copy_rows != NULL;
}

static uint64_t stage_size(const struct relay *relay, const struct layer_desc *desc)
{
	const uint64_t floats = 2 * (uint64_t)MAX(desc->hidden, desc->latent) + desc->routed.count;

	return relay->max_rows * (floats * sizeof(float) + sizeof(int64_t)) +
	       batch_max_slots(relay->max_rows, desc->router.top_k) * (sizeof(int64_t) + sizeof(float)) +
	       BATCH_MAX_SEGMENTS * N_TENSORS * TENSOR_ALIGNMENT;
}

/* ---- Batches ---- */

static bool is_output(enum op op, int tensor)
{
	return tensor == TENSOR_Y || (op != OP_EXPERTS && (tensor == TENSOR_IDS || tensor == TENSOR_WEIGHTS));
}

/* Points the segment's views at the stage from *used on, and lists the copies that this takes. */
static void stage_segment(struct relay *relay, const struct relay_layer *layer, struct segment *segment, uint64_t *used)
{
	const struct memory *stage = &layer->stage->memory;

	for (int tensor = 0; tensor < N_TENSORS; tensor++) {
		struct view *view = segment_view(segment, tensor);

		if (!view->dtype || (view->on_host && !inner_is_gpu(relay)))
			continue;

		const uint64_t row_bytes = segment_columns(segment, tensor, layer->widths) * dtype_size(view->dtype);
		struct copies *copies = view->on_host ? relay->by_cpu : relay->by_gpu;

		copies += is_output(segment->op, tensor) ? TO_CLIENT : FROM_CLIENT;
		copies->items[copies->count++] =
			(struct row_copy){ view->address, view->stride, (char *)stage->host + *used, row_bytes,
					   segment->rows };
		view->address = (inner_is_gpu(relay) ? stage->address : (uintptr_t)stage->host) + *used;
		view->stride = row_bytes;
		*used += ROUND_UP(segment->rows * row_bytes, TENSOR_ALIGNMENT);
	}
}

static int move_rows(struct relay *relay, enum direction direction, struct error *err)
{
	const struct copies *by_cpu = &relay->by_cpu[direction], *by_gpu = &relay->by_gpu[direction];

	for (const struct row_copy *copy = by_cpu->items; copy < by_cpu->items + by_cpu->count; copy++) {
		for (uint64_t row = 0; row < copy->rows; row++) {
			char *theirs = (char *)(uintptr_t)(copy->address + row * copy->stride);
			char *ours = copy->host + row * copy->row_bytes;

			memcpy(direction == FROM_CLIENT ? ours : theirs, direction == FROM_CLIENT ? theirs : ours,
			       copy->row_bytes);
		}
	}
	return by_gpu->count ? relay->home->ops->copy_rows(relay->home, direction, by_gpu->items, by_gpu->count, err)
			     : 0;
}

static int relay_run(struct backend *backend, const struct backend_layer *base, struct segment *segments,
		     size_t n_segments, struct error *err)
{
	const struct relay_layer *layer = container_of(base, struct relay_layer, base);
	struct relay *relay = relay_of(backend);
	uint64_t used = 0;

	if (n_segments > BATCH_MAX_SEGMENTS)
		return error_set(err, -EINVAL, "a batch has at most %d segments", BATCH_MAX_SEGMENTS);
	for (enum direction direction = FROM_CLIENT; direction <= TO_CLIENT; direction++)
		relay->by_cpu[direction].count = relay->by_gpu[direction].count = 0;
	for (size_t i = 0; i < n_segments; i++) {
		relay->staged[i] = segments[i];
		stage_segment(relay, layer, &relay->staged[i], &used);
	}
	if (used > layer->stage->memory.size)
		return error_set(err, -EINVAL, "a batch has more than %u rows or %u slots", relay->max_rows,
				 base->max_slots);

	int r = move_rows(relay, FROM_CLIENT, err);
	if (r == 0)
		r = relay->inner->ops->run(relay->inner, layer->inner, relay->staged, n_segments, err);
	if (r < 0)
		return r;
	for (size_t i = 0; i < n_segments; i++)
		segment_take_results(&segments[i], &relay->staged[i]);
	return move_rows(relay, TO_CLIENT, err);
}

/* ---- Weights ---- */

static int relay_free_memory(struct backend *backend, uint64_t *ret, struct error *err)
{
	struct backend *inner = relay_of(backend)->inner;

	return inner->ops->free_memory(inner, ret, err);
}

static int relay_measure(struct backend *backend, const struct layer_desc *desc, struct backend_need *ret,
			 struct error *err)
{
	struct backend *inner = relay_of(backend)->inner;

	return inner->ops->measure(inner, desc, ret, err);
}

static void relay_unload(struct backend *backend, struct backend_layer *base)
{
	struct relay_layer *layer = container_of(base, struct relay_layer, base);
	struct relay *relay = relay_of(backend);

	if (layer->inner)
		relay->inner->ops->unload(relay->inner, layer->inner);
	stage_put(&relay->stages, layer->stage);
	free(layer);
}

static int relay_load(struct backend *backend, const struct layer_desc *desc, struct backend_layer **ret,
		      struct error *err)
{
	struct relay *relay = relay_of(backend);
	struct relay_layer *layer = calloc(1, sizeof *layer);
	if (!layer)
		return error_no_memory(err);

	int r = stage_take(&relay->stages, stage_size(relay, desc), &layer->stage, err);
	if (r == 0)
		r = relay->inner->ops->load(relay->inner, desc, &layer->inner, err);
	backend->scratch_bytes = relay->inner->scratch_bytes;
	if (r != 0) {
		relay_unload(backend, &layer->base);
		return r;
	}
	layer->base = *layer->inner;
	layer->widths = (struct widths){ desc->hidden, layer_expert_hidden(desc), desc->routed.count };
	*ret = &layer->base;
	return 0;
}

static int relay_use_tactics(struct backend *backend, struct backend_layer *layer, const struct tactic_choice *choice,
			     struct error *err)
{
	struct backend *inner = relay_of(backend)->inner;

	return inner->ops->use_tactics(inner, container_of(layer, struct relay_layer, base)->inner, choice, err);
}

static int relay_load_adapter(struct backend *backend, const struct backend_layer *layer,
			      const struct adapter_desc *desc, struct backend_adapter **ret, struct error *err)
{
	struct backend *inner = relay_of(backend)->inner;

	return inner->ops->load_adapter(inner, container_of(layer, struct relay_layer, base)->inner, desc, ret, err);
}

static void relay_unload_adapter(struct backend *backend, struct backend_adapter *adapter)
{
	struct backend *inner = relay_of(backend)->inner;

	inner->ops->unload_adapter(inner, adapter);
}

static void relay_close(struct backend *backend)
{
	struct relay *relay = relay_of(backend);

	relay->inner->ops->close(relay->inner);
	free(relay);
}

static const struct backend_ops relay_ops = {
	.close = relay_close,
	.free_memory = relay_free_memory,
	.measure = relay_measure,
	.load = relay_load,
	.unload = relay_unload,
	.use_tactics = relay_use_tactics,
	.load_adapter = relay_load_adapter,
	.unload_adapter = relay_unload_adapter,
	.run = relay_run,
};

int relay_open(struct backend *home, struct backend *inner, uint32_t max_rows, struct backend **ret, struct error *err)
{
	struct relay *relay = calloc(1, sizeof *relay);

	if (!relay) {
		inner->ops->close(inner);
		return error_no_memory(err);
	}
	relay->base = *inner;
	relay->base.ops = &relay_ops;
	relay->base.is_relay = true;
	relay->base.time_sliced = false;
	relay->home = home;
	relay->inner = inner;
	relay->max_rows = max_rows;
	relay->stages.backend = inner_is_gpu(relay) ? inner : home; /* what one GPU pins is pinned for all */
	*ret = &relay->base;
	return 0;
}
