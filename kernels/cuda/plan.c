#include "kernels/cuda/plan.h"

#include "common/util.h"
#include "kernels/check.h"
#include "kernels/cuda/pack.h"

#define SCRATCH_ALIGNMENT 256

#define TOP_K_SHARED_BYTES(experts, n_groups) (((experts) + (n_groups)) * sizeof(uint32_t))
#define SORT_SHARED_BYTES(experts) (sizeof(uint32_t[2]) * (SORT_THREADS / WARP_LANES + (experts)))

/* Up to these many rows, a smaller router tile spreads the work over more multiprocessors than it wastes in loads. */
#define ROUTER_TILE_1_MAX_ROWS 8
#define ROUTER_TILE_4_MAX_ROWS 128

/* Routing is uneven, and an expert that overflows its tile is read twice. So the mean fills a tile only this far. */
#define TILE_FILL_PERCENT 75

/* That the driver keeps for each block. */
#define RESERVED_SHARED_BYTES 1024

/* With these, even 4-bit weights have 64 KiB in flight on a multiprocessor: over 2 us of its share of an H100's memory.
 */
#define MAX_STAGES 16

#define ROUTER_INFO(side, down, across, unroll)                                                                        \
	[KERNEL_ROUTER + ROUTER_TILE_##side] = {                                                                       \
		.name = "moe_router_" #side,                                                                           \
		.params_size = sizeof(struct router_params),                                                           \
		.threads = WARP_LANES * (down) * (across),                                                             \
		.tokens = (side) * (down),                                                                             \
		.weight_rows = (side) * (across),                                                                      \
	},

#define GEMM_INFO(prefix, layout, size, rows, warps_down, stages)                                                      \
	[KERNEL_GEMM_##prefix##_##size] = {                                                                            \
		.name = "moe_gemm_" #prefix "_" #size,                                                                 \
		.params_size = sizeof(struct gemm_params),                                                             \
		.threads = GEMM_THREADS,                                                                               \
		.shared_bytes = (stages)*GEMM_STAGE_BYTES(layout, size, rows),                                         \
		.tokens = (size),                                                                                      \
		.weight_rows = (rows),                                                                                 \
	},

#define HOPPER_INFO(prefix, layout, size, consumers)                                                                   \
	[KERNEL_WGMMA_##prefix##_##size] = {                                                                           \
		.name = "moe_wgmma_" #prefix "_" #size,                                                                \
		.params_size = sizeof(struct gemm_params),                                                             \
		.threads = HOPPER_THREADS(consumers),                                                                  \
		.shared_bytes = (consumers)*HOPPER_RESULT_BYTES(size),                                                 \
		.tokens = (size),                                                                                      \
		.weight_rows = (consumers)*PACK_TILE,                                                                  \
		.stage_bytes = HOPPER_STAGE_BYTES(layout, size, consumers) + HOPPER_BARRIER_BYTES,                     \
		.resident_blocks = HOPPER_BLOCKS(consumers),                                                           \
	},

const char *const tactic_names[TACTIC_COUNT] = { "mma-sync", "wgmma" };

const struct kernel_info kernel_table[KERNEL_COUNT] = {
	[KERNEL_PREPARE] = { "moe_prepare", sizeof(struct prepare_params), ROW_THREADS },
	[KERNEL_NORMALIZE] = { "moe_normalize", sizeof(struct normalize_params), ROW_THREADS, ROW_SHARED_BYTES },
	[KERNEL_TOP_K] = { "moe_top_k", sizeof(struct top_k_params), WARP_LANES,
			   TOP_K_SHARED_BYTES(LAYER_MAX_EXPERTS, LAYER_MAX_EXPERTS) },
	[KERNEL_HEALTH] = { "moe_health", sizeof(struct health_params), HEALTH_THREADS, HEALTH_SHARED_BYTES },
	[KERNEL_SORT] = { "moe_sort", sizeof(struct sort_params), SORT_THREADS, SORT_SHARED_BYTES(LAYER_MAX_EXPERTS) },
	[KERNEL_TRANSFORM] = { "moe_transform", sizeof(struct transform_params), ROW_THREADS, ROW_SHARED_BYTES },
	[KERNEL_SHRINK] = { "moe_shrink", sizeof(struct shrink_params), SHRINK_THREADS, SHRINK_SHARED_BYTES },
	[KERNEL_COMBINE] = { "moe_combine", sizeof(struct combine_params), ROW_THREADS },
	[KERNEL_FINISH] = { "moe_finish", sizeof(struct finish_params), ROW_THREADS },
	ROUTER_TILES(ROUTER_INFO) GEMM_KERNELS(GEMM_INFO) HOPPER_KERNELS(HOPPER_INFO)
};

/* ---- Shapes ---- */

struct stack_use {
	const struct matrices *stack;
	uint32_t count; /* 0 if the layer does not have it */
};

static void note_stacks(struct shape *shape, const struct layer_desc *desc)
{
	const struct experts *routed = &desc->routed, *shared = &desc->shared;
	const bool gated = activation_is_gated(desc->activation.kind);
	const struct stack_use uses[] = {
		{ &routed->gate, gated * routed->count }, { &routed->up, routed->count },
		{ &routed->down, routed->count },	  { &shared->gate, gated * shared->count },
		{ &shared->up, shared->count },		  { &shared->down, shared->count },
		{ &desc->to_latent, desc->latent != 0 },  { &desc->from_latent, desc->latent != 0 },
	};

	shape->compute = DTYPE_F16;
	for (const struct stack_use *use = uses; use < uses + ARRAY_SIZE(uses); use++)
		if (use->count && (use->stack->quantization || use->stack->dtype != DTYPE_F16))
			shape->compute = DTYPE_BF16;
	for (size_t i = 0; i < ARRAY_SIZE(uses); i++) {
		uint32_t *layouts = i < TARGET_SHARED_GATE ? &shape->routed_layouts : &shape->dense_layouts;

		for (uint32_t index = 0; index < uses[i].count; index++)
			*layouts |= 1U << layout_of(matrix_quantization(uses[i].stack, index), shape->compute);
		shape->transforms |= stack_has_transforms(uses[i].stack, uses[i].count);
	}
	shape->transforms |= gated && !(gate_and_up_match(routed) && gate_and_up_match(shared));
}

int shape_of(const struct layer_desc *desc, struct shape *ret, struct error *err)
{
	const struct experts *routed = &desc->routed, *shared = &desc->shared;

	int r = layer_check(desc, err);
	if (r < 0)
		return r;
	*ret = (struct shape){
		.hidden = desc->hidden,
		.experts = routed->count,
		.width = routed->width,
		.shared_width = shared->count ? shared->width : 0,
		.latent = desc->latent,
		.shared_gate = desc->shared_gate != NULL,
		.norms = desc->router.pre_norm || routed->pre_norm || routed->post_norm || shared->pre_norm,
		.routed_norm = routed->pre_norm != NULL,
		.weighs_inputs = desc->weigh_inputs,
		.transforms = desc->weigh_inputs,
	};
	note_stacks(ret, desc);
	return 0;
}

uint32_t row_pitch(uint32_t cols)
{
	return ROUND_UP(cols, ROW_PITCH_UNIT);
}

uint32_t shape_expert_hidden(const struct shape *shape)
{
	return shape->latent ? shape->latent : shape->hidden;
}

uint32_t shape_logit_columns(const struct shape *shape)
{
	return shape->experts + shape->shared_gate;
}

/* ---- Tiles and grids ---- */

enum gemm_tile plan_last_tile(enum tactic tactic, uint32_t layouts)
{
	const bool quantized = layouts >> LAYOUT_F16 > 1;

	if (tactic == TACTIC_WGMMA)
		return quantized ? GEMM_TILE_128 : GEMM_TILE_192;
	return quantized ? GEMM_TILE_64 : GEMM_TILE_128;
}

enum kernel plan_gemm_kernel(enum tactic tactic, enum layout layout, enum gemm_tile tile)
{
#define SMALLEST(X, name, layout) [layout] = KERNEL_##X##_##name##_16,
	static const enum kernel smallest[TACTIC_COUNT][LAYOUT_COUNT] = {
		[TACTIC_MMA_SYNC] = { EACH_LAYOUT(GEMM, SMALLEST, SMALLEST) },
		[TACTIC_WGMMA] = { EACH_LAYOUT(WGMMA, SMALLEST, SMALLEST) },
	};
#undef SMALLEST

	return smallest[tactic][layout] + tile;
}

/* A tile has the same size in every layout and tactic that has it. */
static const struct kernel_info *tile_info(enum gemm_tile tile)
{
	return &kernel_table[plan_gemm_kernel(TACTIC_WGMMA, LAYOUT_BF16, tile)];
}

uint32_t plan_tile_tokens(enum gemm_tile tile)
{
	return tile_info(tile)->tokens;
}

struct gemm_launch plan_launch(enum kernel kernel, uint64_t tiles, const struct device_limits *device)
{
	const struct kernel_info *info = &kernel_table[kernel];

	if (!info->resident_blocks)
		return (struct gemm_launch){ tiles, 0, info->shared_bytes };

	const uint32_t share = device->multiprocessor_shared_bytes / info->resident_blocks - RESERVED_SHARED_BYTES;
	const uint32_t room = MIN(share, device->block_shared_bytes) - info->shared_bytes;
	const uint32_t stages = MIN(room / info->stage_bytes, MAX_STAGES);

	return (struct gemm_launch){ MIN(tiles, (uint64_t)device->multiprocessors * info->resident_blocks), stages,
				     info->shared_bytes + stages * info->stage_bytes };
}

static enum gemm_tile tile_holding(uint64_t tokens, enum tactic tactic, uint32_t layouts)
{
	enum gemm_tile tile = 0;

	while (tile < plan_last_tile(tactic, layouts) && tile_info(tile)->tokens < tokens)
		tile++;
	return tile;
}

/* One matrix has few blocks to give, so its tile shrinks until every dense GEMM reaches every multiprocessor. */
static enum gemm_tile dense_tile(const struct shape *shape, uint64_t rows, enum tactic tactic, uint32_t multiprocessors)
{
	uint32_t weight_rows = MIN(shape->hidden, shape_expert_hidden(shape));
	enum gemm_tile tile = tile_holding(rows, tactic, shape->dense_layouts);

	if (shape->shared_width)
		weight_rows = MIN(weight_rows, 2 * shape->shared_width);
	for (; tile > 0; tile--) {
		const struct kernel_info *info = tile_info(tile);

		if (DIV_ROUND_UP(rows, info->tokens) * DIV_ROUND_UP(weight_rows, info->weight_rows) >= multiprocessors)
			break;
	}
	return tile;
}

static enum router_tile router_tile(uint32_t rows)
{
	if (rows <= ROUTER_TILE_1_MAX_ROWS)
		return ROUTER_TILE_1;
	return rows <= ROUTER_TILE_4_MAX_ROWS ? ROUTER_TILE_4 : ROUTER_TILE_8;
}

struct plan plan_batch(const struct shape *shape, const struct batch_size *size, enum tactic tactic,
		       uint32_t multiprocessors)
{
	uint64_t wanted =
		DIV_ROUND_UP((uint64_t)size->expert_slots * 100, (uint64_t)shape->experts * TILE_FILL_PERCENT);

	return (struct plan){
		.router = router_tile(size->router_rows),
		.routed = tile_holding(wanted, tactic, shape->routed_layouts),
		.dense = dense_tile(shape, size->layer_rows, tactic, multiprocessors),
		.tactic = tactic,
	};
}

/* An expert's first tile costs one slot, and each further one a whole tile of them. */
uint32_t plan_max_tiles(uint32_t slots, uint32_t experts, uint32_t tile_tokens)
{
	uint32_t live = MIN(slots, experts);

	return live + (slots - live) / tile_tokens;
}

uint32_t plan_top_k_shared_bytes(uint32_t experts, uint32_t n_groups)
{
	return TOP_K_SHARED_BYTES(experts, n_groups);
}

uint32_t plan_sort_shared_bytes(uint32_t experts)
{
	return SORT_SHARED_BYTES(experts);
}

/* ---- Scratch memory ---- */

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

/* The dense matrices run before or after the routed experts, and use the same room for what lies by place. */
static void plan_rows(struct scratch_layout *at, const struct shape *shape, uint64_t rows, uint64_t slots)
{
	const uint64_t pitch = row_pitch(shape->hidden), expert_pitch = row_pitch(shape_expert_hidden(shape));
	const uint64_t activations = MAX(slots * row_pitch(shape->width), rows * row_pitch(shape->shared_width));
	const uint64_t inputs = shape->transforms ? MAX(activations, MAX(slots * expert_pitch, rows * pitch)) : 0;
	const bool apart = shape->norms || shape->latent;
	uint64_t *used = &at->device_bytes;

	at->transformed = reserve(used, inputs, sizeof(uint16_t));
	at->input_scales = reserve(used, inputs >> INPUT_SPAN_SHIFT, sizeof(float));
	at->x = reserve_rows(used, rows * pitch, true, true);
	at->normed = reserve_rows(used, rows * pitch, shape->norms, shape->norms);
	at->expert_x =
		shape->latent || shape->routed_norm ? reserve_rows(used, rows * expert_pitch, true, true) : at->x;
	at->routed = reserve_rows(used, rows * pitch, apart, false);
	at->shared = reserve_rows(used, rows * pitch, shape->shared_width, false);
	at->activations = reserve_rows(used, activations, shape->transforms, true);
	at->results = reserve_rows(used, slots * expert_pitch, true, false);
}

struct scratch_layout plan_scratch(const struct shape *shape, uint32_t max_rows, uint32_t max_slots)
{
	const uint64_t rows = max_rows, slots = max_slots;
	const uint64_t chunks = MIN(rows, rows / HEALTH_CHUNK_ROWS + BATCH_MAX_SEGMENTS);
	const uint32_t tiles = plan_max_tiles(max_slots, shape->experts, tile_info(0)->tokens);
	struct scratch_layout at = { .device_bytes = shape->experts * sizeof(uint32_t) };

	at.segments = reserve(&at.device_bytes, BATCH_MAX_SEGMENTS, sizeof(struct device_segment));
	reserve(&at.device_bytes, rows, sizeof(struct device_adapter *));
	at.pinned_bytes = at.device_bytes;

	at.slots = reserve(&at.device_bytes, slots, sizeof(struct slot));
	at.place_rows = reserve(&at.device_bytes, slots, sizeof(uint32_t));
	at.tiles = reserve(&at.device_bytes, tiles, sizeof(struct token_tile));
	at.logits = reserve(&at.device_bytes, rows * shape_logit_columns(shape), sizeof(float));
	at.shrunk = reserve(&at.device_bytes, slots, sizeof(uint16_t[2][ADAPTER_MAX_RANK]));
	plan_rows(&at, shape, rows, slots);

	at.used_ids = reserve(&at.pinned_bytes, slots, sizeof(int32_t));
	at.scored = reserve(&at.pinned_bytes, chunks, sizeof(uint32_t));
	at.squared_logsumexp = reserve(&at.pinned_bytes, chunks, sizeof(double));
	at.probability = reserve(&at.pinned_bytes, chunks * shape->experts, sizeof(float));
	at.host_logits = reserve(&at.pinned_bytes, rows * shape->experts, sizeof(float));
	return at;
}
