#include "kernels/cuda/scratch.h"

#include <assert.h>

#include "kernels/arena.h"

#define ALIGNMENT 256
#define MAX_SLOTS ((uint64_t)INT32_MAX)

/* The GEMM numbers the 128-byte lines of its input with 32 bits. */
#define MAX_DEVICE_BYTES ((uint64_t)PACK_ROW_BYTES << 32)

static struct scratch_array reserve(struct scratch_region *region, uint64_t count, size_t item_size)
{
	struct arena arena = { .used = region->bytes };

	if (count == 0)
		return (struct scratch_array){ 0 };

	const struct scratch_array array = { arena_reserve(&arena, count, item_size, ALIGNMENT), count * item_size };

	assert(region->n_guards < SCRATCH_MAX_ARRAYS);
	region->guards[region->n_guards++] = arena_reserve(&arena, 1, SCRATCH_GUARD_BYTES, 1);
	region->bytes = arena.used;
	return array;
}

static struct row_arrays reserve_rows(struct scratch_region *region, uint64_t values, bool exact, bool narrow)
{
	struct row_arrays at;

	at.exact = reserve(region, exact ? values : 0, sizeof(float));
	at.narrow = reserve(region, narrow ? values : 0, sizeof(uint16_t));
	return at;
}

/* `inputs` and `activations` count values. */
static struct token_pool reserve_pool(struct scratch_region *region, const struct shape *shape, uint64_t places,
				      uint64_t inputs, uint64_t activations)
{
	const uint64_t transformed = shape->transforms ? MAX(inputs, activations) : 0;
	struct token_pool pool;

	pool.transformed = reserve(region, transformed, sizeof(uint16_t));
	pool.input_scales = reserve(region, transformed >> INPUT_SPAN_SHIFT, sizeof(float));
	pool.shrunk = reserve(region, places, sizeof(uint16_t[2][ADAPTER_MAX_RANK]));
	pool.activations = reserve_rows(region, activations, shape->transforms, true);
	return pool;
}

static void plan_upload(struct scratch_layout *at)
{
	const uint64_t bytes =
		sizeof(struct device_segment[BATCH_MAX_SEGMENTS]) + at->max_rows * sizeof(struct device_adapter *);

	at->upload = reserve(&at->device, 1, bytes);
	at->host_upload = reserve(&at->pinned, 1, bytes);
}

static void plan_routing(struct scratch_layout *at, const struct shape *shape)
{
	const uint32_t tiles = plan_max_tiles(at->max_slots, shape->experts, plan_tile_tokens(0));
	const uint64_t spans = shape_rounded_spans(shape);
	struct scratch_region *device = &at->device;

	at->slots = reserve(device, at->max_slots, sizeof(struct slot));
	at->place_rows = reserve(device, at->max_slots, sizeof(uint32_t));
	at->tiles = reserve(device, tiles, sizeof(struct token_tile));
	at->queue_head = reserve(device, 1, sizeof(struct queue_head));
	at->finished = reserve(device, tiles, sizeof(uint32_t));
	at->span_arrivals = reserve(device, tiles * spans, sizeof(uint32_t));
	at->activation_scales = reserve(device, at->max_slots * spans, sizeof(float));
	at->logits = reserve(device, (uint64_t)at->max_rows * shape_logit_columns(shape), sizeof(float));
}

/* The projections of a latent space run before and after the routed experts, and use their pool. */
static void plan_rows(struct scratch_layout *at, const struct shape *shape)
{
	const uint64_t rows = at->max_rows, places = shape->width ? at->max_slots : rows;
	const uint64_t pitch = row_pitch(shape->hidden), expert_pitch = row_pitch(shape_expert_hidden(shape));
	const bool apart = shape->norms || shape->latent;
	const bool narrow_results = shape->width && shape->compute == DTYPE_BF16; /* F16 could overflow. */
	struct scratch_region *device = &at->device;

	at->routed_pool = reserve_pool(device, shape, places, MAX(places * expert_pitch, rows * pitch),
				       places * row_pitch(shape->width));
	if (shape->shared_width)
		at->shared_pool =
			reserve_pool(device, shape, rows, rows * pitch, rows * row_pitch(shape->shared_width));
	at->x = reserve_rows(device, rows * pitch, true, true);
	at->normed = reserve_rows(device, rows * pitch, shape->norms, shape->norms);
	at->expert_x =
		shape->latent || shape->routed_norm ? reserve_rows(device, rows * expert_pitch, true, true) : at->x;
	at->routed = reserve_rows(device, rows * pitch, apart, false);
	at->shared = reserve_rows(device, rows * pitch, shape->shared_width, false);
	at->results = reserve_rows(device, places * expert_pitch, !narrow_results, narrow_results);
}

static void plan_pinned(struct scratch_layout *at, const struct shape *shape)
{
	const uint64_t rows = at->max_rows, chunks = MIN(rows, rows / HEALTH_CHUNK_ROWS + BATCH_MAX_SEGMENTS);
	struct scratch_region *pinned = &at->pinned;

	at->host_slots = reserve(pinned, shape->width ? 0 : at->max_slots, sizeof(struct slot));
	at->used_ids = reserve(pinned, at->max_slots, sizeof(int32_t));
	at->scored = reserve(pinned, chunks, sizeof(uint32_t));
	at->squared_logsumexp = reserve(pinned, chunks, sizeof(double));
	at->probability = reserve(pinned, chunks * shape->experts, sizeof(float));
	at->host_logits = reserve(pinned, rows * shape->experts, sizeof(float));
	at->device_guards = reserve(pinned, at->device.n_guards, SCRATCH_GUARD_BYTES);
}

int plan_scratch(const struct shape *shape, uint32_t max_rows, uint32_t slots_per_row, struct scratch_layout *ret,
		 struct error *err)
{
	const uint64_t max_slots = batch_max_slots(max_rows, slots_per_row);

	if (max_slots > MAX_SLOTS)
		return error_set(err, -ENOMEM,
				 "batches of %u rows with %u experts each have %" PRIu64
				 " slots; the limit is %" PRIu64,
				 max_rows, slots_per_row, max_slots, MAX_SLOTS);

	*ret = (struct scratch_layout){ max_rows, max_slots };
	ret->counts = reserve(&ret->device, 1, SCRATCH_COUNTS_BYTES);
	plan_upload(ret);
	plan_routing(ret, shape);
	plan_rows(ret, shape);
	plan_pinned(ret, shape);
	if (ret->device.bytes > MAX_DEVICE_BYTES)
		return error_set(err, -ENOMEM,
				 "batches of %u rows need %" PRIu64 " MiB of GPU memory, but the limit is %" PRIu64
				 " MiB",
				 max_rows, ret->device.bytes >> 20, MAX_DEVICE_BYTES >> 20);
	return 0;
}
