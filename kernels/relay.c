/* A back end around another, which cannot reach clients' buffers because they are those of some other GPU. Rows pass
 * through a stage in pinned host memory; but the CPU works on host buffers where they are. */
#include <stdlib.h>

#include "kernels/arena.h"
#include "kernels/stage.h"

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

/* ---- Batches ---- */

static uint64_t row_bytes_of(struct segment *segment, int tensor, struct widths widths)
{
	return segment_columns(segment, tensor, widths) * dtype_size(segment_view(segment, tensor)->dtype);
}

/* Measures a batch that no real one exceeds: every tensor is present, in its widest dtype, and every segment leaves the
 * most room unused. The second segment stands for the slots that a caller's larger K can add. */
static uint64_t stage_size(uint32_t max_rows, uint32_t top_k, struct widths widths)
{
	const struct view floats = { DTYPE_F32 }, integers = { DTYPE_I64 };
	const enum op widest = widths.expert_hidden > widths.hidden ? OP_EXPERTS : OP_LAYER;
	struct segment segments[] = {
		{ widest, .rows = max_rows, top_k, floats, floats, integers, floats, integers, floats },
		{ OP_EXPERTS, .rows = 1, LAYER_MAX_TOP_K, .ids = integers, .weights = floats },
	};
	struct arena measure = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(segments); i++)
		for (int tensor = 0; tensor < N_TENSORS; tensor++)
			arena_take(&measure, segments[i].rows, row_bytes_of(&segments[i], tensor, widths));
	arena_take(&measure, (uint64_t)BATCH_MAX_SEGMENTS * N_TENSORS, CACHE_LINE + ARENA_RED_ZONE_BYTES);
	return measure.used;
}

static bool is_output(enum op op, int tensor)
{
	return tensor == TENSOR_Y || (op != OP_EXPERTS && (tensor == TENSOR_IDS || tensor == TENSOR_WEIGHTS));
}

/* Points the segment's views at the stage, and lists the copies that this takes. */
static void stage_segment(struct relay *relay, const struct relay_layer *layer, struct segment *segment,
			  struct arena *arena)
{
	const struct memory *stage = &layer->stage->memory;

	for (int tensor = 0; tensor < N_TENSORS; tensor++) {
		struct view *view = segment_view(segment, tensor);

		if (!view->dtype || (view->on_host && !inner_is_gpu(relay)))
			continue;

		const uint64_t row_bytes = row_bytes_of(segment, tensor, layer->widths);
		char *rows = arena_take(arena, segment->rows, row_bytes);
		struct copies *copies = view->on_host ? relay->by_cpu : relay->by_gpu;

		copies += is_output(segment->op, tensor) ? TO_CLIENT : FROM_CLIENT;
		copies->items[copies->count++] =
			(struct row_copy){ view->address, view->stride, rows, row_bytes, segment->rows };
		view->address = (uintptr_t)rows + (inner_is_gpu(relay) ? stage->address - (uintptr_t)stage->host : 0);
		view->stride = row_bytes;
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
	struct arena arena = { layer->stage->memory.host, layer->stage->memory.size };

	if (n_segments > BATCH_MAX_SEGMENTS)
		return error_set(err, -EINVAL, "a batch has at most %d segments", BATCH_MAX_SEGMENTS);
	for (enum direction direction = FROM_CLIENT; direction <= TO_CLIENT; direction++)
		relay->by_cpu[direction].count = relay->by_gpu[direction].count = 0;
	for (size_t i = 0; i < n_segments; i++) {
		relay->staged[i] = segments[i];
		stage_segment(relay, layer, &relay->staged[i], &arena);
	}

	int r = arena_check(&arena, "the rows on their way to another device", err);
	if (r == 0)
		r = move_rows(relay, FROM_CLIENT, err);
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

	layer->widths = (struct widths){ desc->hidden, layer_expert_hidden(desc), desc->routed.count };

	int r = stage_take(&relay->stages, stage_size(relay->max_rows, layer_slots_per_row(desc), layer->widths),
			   &layer->stage, err);
	if (r == 0)
		r = relay->inner->ops->load(relay->inner, desc, &layer->inner, err);
	backend->scratch_bytes = relay->inner->scratch_bytes;
	if (r != 0) {
		relay_unload(backend, &layer->base);
		return r;
	}
	layer->base = *layer->inner;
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
