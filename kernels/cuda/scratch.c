#include "kernels/cuda/scratch.h"

#include "common/util.h"

#define SCRATCH_ALIGNMENT 256

static uint64_t reserve(uint64_t *used, uint64_t count, size_t element_size)
{
	uint64_t offset = ROUND_UP(*used, SCRATCH_ALIGNMENT);

	*used = offset + count * element_size;
	return offset;
}

static struct row_offsets reserve_rows(uint64_t *used, uint64_t values, bool exact, bool narrow)
{
	struct row_offsets at = { 0 };

	if (exact)
		at.exact = reserve(used, values, sizeof(float));
	if (narrow)
		at.narrow = reserve(used, values, sizeof(uint16_t));
	return at;
}

/* `inputs` and `activations` count values. */
static struct token_pool reserve_pool(uint64_t *used, const struct shape *shape, uint64_t places, uint64_t inputs,
				      uint64_t activations)
{
	const uint64_t transformed = shape->transforms ? MAX(inputs, activations) : 0;
	struct token_pool pool;

	pool.transformed = reserve(used, transformed, sizeof(uint16_t));
	pool.input_scales = reserve(used, transformed >> INPUT_SPAN_SHIFT, sizeof(float));
	pool.shrunk = reserve(used, places, sizeof(uint16_t[2][ADAPTER_MAX_RANK]));
	pool.activations = reserve_rows(used, activations, shape->transforms, true);
	return pool;
}

/* The projections of a latent space run before and after the routed experts, and use their pool. */
static void plan_rows(struct scratch_layout *at, const struct shape *shape, uint64_t rows, uint64_t slots)
{
	const uint64_t pitch = row_pitch(shape->hidden), expert_pitch = row_pitch(shape_expert_hidden(shape));
	const bool apart = shape->norms || shape->latent;
	uint64_t *used = &at->device_bytes;

	at->routed_pool = reserve_pool(used, shape, slots, MAX(slots * expert_pitch, rows * pitch),
				       slots * row_pitch(shape->width));
	if (shape->shared_width)
		at->shared_pool = reserve_pool(used, shape, rows, rows * pitch, rows * row_pitch(shape->shared_width));
	at->x = reserve_rows(used, rows * pitch, true, true);
	at->normed = reserve_rows(used, rows * pitch, shape->norms, shape->norms);
	at->expert_x =
		shape->latent || shape->routed_norm ? reserve_rows(used, rows * expert_pitch, true, true) : at->x;
	at->routed = reserve_rows(used, rows * pitch, apart, false);
	at->shared = reserve_rows(used, rows * pitch, shape->shared_width, false);
	at->results = reserve_rows(used, slots * expert_pitch, true, false);
}

struct scratch_layout plan_scratch(const struct shape *shape, uint32_t max_rows, uint32_t max_slots)
{
	const uint64_t rows = max_rows, slots = max_slots;
	const uint64_t chunks = MIN(rows, rows / HEALTH_CHUNK_ROWS + BATCH_MAX_SEGMENTS);
	const uint32_t tiles = plan_max_tiles(max_slots, shape->experts, plan_tile_tokens(0));
	struct scratch_layout at = { .device_bytes = shape->experts * sizeof(uint32_t) };

	at.segments = reserve(&at.device_bytes, BATCH_MAX_SEGMENTS, sizeof(struct device_segment));
	reserve(&at.device_bytes, rows, sizeof(struct device_adapter *));
	at.pinned_bytes = at.device_bytes;

	at.slots = reserve(&at.device_bytes, slots, sizeof(struct slot));
	at.place_rows = reserve(&at.device_bytes, slots, sizeof(uint32_t));
	at.tiles = reserve(&at.device_bytes, tiles, sizeof(struct token_tile));
	at.queue_head = reserve(&at.device_bytes, 1, sizeof(struct queue_head));
	at.finished = reserve(&at.device_bytes, tiles, sizeof(uint32_t));
	at.logits = reserve(&at.device_bytes, rows * shape_logit_columns(shape), sizeof(float));
	plan_rows(&at, shape, rows, shape->is_trunk ? rows : slots);

	at.host_slots = reserve(&at.pinned_bytes, shape->is_trunk ? slots : 0, sizeof(struct slot));
	at.used_ids = reserve(&at.pinned_bytes, slots, sizeof(int32_t));
	at.scored = reserve(&at.pinned_bytes, chunks, sizeof(uint32_t));
	at.squared_logsumexp = reserve(&at.pinned_bytes, chunks, sizeof(double));
	at.probability = reserve(&at.pinned_bytes, chunks * shape->experts, sizeof(float));
	at.host_logits = reserve(&at.pinned_bytes, rows * shape->experts, sizeof(float));
	return at;
}
