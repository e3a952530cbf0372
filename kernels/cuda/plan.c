#include "kernels/cuda/plan.h"

#include "common/hash.h"
#include "common/util.h"
#include "kernels/check.h"
#include "kernels/cuda/pack.h"

/* One block of moe_route chooses every row's experts, so with more rows than this separate launches are quicker. */
#define ROUTE_MAX_ROWS 32

/* Routing is uneven, and an expert that overflows its tile is read twice. So the mean fills a tile only this far. */
#define TILE_FILL_PERCENT 75

/* The driver keeps so much shared memory for each block. */
#define RESERVED_SHARED_BYTES 1024

/* So many keep 64 KiB of 4-bit weights in flight on a multiprocessor: over 2 us of its share of an H100's memory. */
#define MAX_STAGES 16

/* A wave gives each block this many tiles of either GEMM, and leaves the rest of L2 to the weights. */
#define WAVE_ROUNDS 2
#define WAVE_L2_PERCENT 50

#define GEMM_INFO(prefix, layout, size, rows, warps_down, depth)                                                       \
	[KERNEL_GEMM_##prefix##_##size] = {                                                                            \
		.name = "moe_gemm_" #prefix "_" #size,                                                                 \
		.params_size = sizeof(struct gemm_params),                                                             \
		.threads = GEMM_THREADS,                                                                               \
		.shared_bytes = (depth)*GEMM_STAGE_BYTES(layout, size, rows, 1),                                       \
		.stages = (depth),                                                                                     \
		.tokens = (size),                                                                                      \
		.weight_rows = (rows),                                                                                 \
	},

#define HOPPER_INFO(prefix, layout, size, consumers)                                                                   \
	[KERNEL_WGMMA_##prefix##_##size] = {                                                                           \
		.name = "moe_wgmma_" #prefix "_" #size,                                                                \
		.params_size = sizeof(struct hopper_params),                                                           \
		.threads = HOPPER_THREADS(consumers),                                                                  \
		.shared_bytes = (consumers)*HOPPER_RESULT_BYTES(size) + HOPPER_TICKETS * HOPPER_TICKET_BYTES,          \
		.tokens = (size),                                                                                      \
		.weight_rows = (consumers)*PACK_TILE,                                                                  \
		.stage_bytes = HOPPER_STAGE_BYTES(layout, size, consumers) + HOPPER_BARRIER_BYTES,                     \
		.resident_blocks = HOPPER_BLOCKS(layout, consumers),                                                   \
	},

const struct kernel_info kernel_table[KERNEL_COUNT] = {
	[KERNEL_PREPARE] = { "moe_prepare", sizeof(struct route_params), ROW_THREADS },
	[KERNEL_ROUTER] = { "moe_router", sizeof(struct router_step), ROUTE_THREADS,
			    ROUTER_SHARED_BYTES(ROUTER_TILE_ROWS, ROUTER_TILE_COLUMNS) },
	[KERNEL_TOP_K] = { "moe_top_k", sizeof(struct route_params), WARP_LANES,
			   TOP_K_SHARED_BYTES(LAYER_MAX_EXPERTS, LAYER_MAX_EXPERTS) },
	[KERNEL_SORT] = { "moe_sort", sizeof(struct route_params), ROUTE_THREADS,
			  SORT_SHARED_BYTES(LAYER_MAX_EXPERTS) },
	[KERNEL_ROUTE] = { "moe_route", sizeof(struct route_params), ROUTE_THREADS,
			   ROUTE_SHARED_BYTES(ROUTE_MAX_EXPERTS, ROUTE_MAX_EXPERTS) },
	[KERNEL_NORMALIZE] = { "moe_normalize", sizeof(struct normalize_params), ROW_THREADS, ROW_SHARED_BYTES },
	[KERNEL_TRANSFORM] = { "moe_transform", sizeof(struct transform_params), ROW_THREADS, ROW_SHARED_BYTES },
	[KERNEL_SHRINK] = { "moe_shrink", sizeof(struct shrink_params), SHRINK_THREADS, SHRINK_SHARED_BYTES },
	[KERNEL_COMBINE] = { "moe_combine", sizeof(struct combine_params), ROW_THREADS },
	[KERNEL_FINISH] = { "moe_finish", sizeof(struct finish_params), ROW_THREADS, HEALTH_SHARED_BYTES },
	[KERNEL_MOVE] = { "moe_move", sizeof(struct move_params), ROW_THREADS },
	GEMM_KERNELS(GEMM_INFO) HOPPER_KERNELS(HOPPER_INFO)
};

/* ---- Shapes ---- */

struct stack_use {
	const struct matrices *stack;
	uint32_t count; /* 0 if the layer does not have it */
};

static int note_matrix(struct shape *shape, uint32_t *layouts, const struct matrices *stack, uint32_t index,
		       struct error *err)
{
	const struct quantization *q = matrix_quantization(stack, index);
	const enum layout layout = layout_of(q, shape->compute, stack->cols);
	const uint32_t facts[] = {
		layout,	       stack->rows,	stack->cols,	 q->scale_type,	   q->group,
		q->asymmetric, !q->input_scale, !q->input_order, q->rounding.kind, q->rounding.group
	};
	const uint32_t gguf_facts[] = { q->coding, q->has_offsets, q->has_multipliers };

	if (layout == LAYOUT_GGUF && q->rounding.kind != ROUNDING_NONE)
		return error_set(
			err, -EINVAL,
			"the CUDA back end cannot quantize the activations of weights with offsets or multipliers");
	*layouts |= 1U << layout;
	shape->scalings[layout] |= 1U << scaling_of(q, stack->cols);
	shape->kind = hash_add(shape->kind, facts, sizeof facts);
	if (layout == LAYOUT_GGUF)
		shape->kind = hash_add(shape->kind, gguf_facts, sizeof gguf_facts);
	return 0;
}

/* Says whether each matrix only rounds its input, and needs no more than a span of it to do so. */
static bool rounds_by_span(const struct matrices *stack, uint32_t count)
{
	for (uint32_t i = 0; i < count; i++) {
		const struct quantization *q = matrix_quantization(stack, i);

		if (q->input_scale ||
		    (q->rounding.kind == ROUNDING_E4M3_DYNAMIC && q->rounding.group > 1U << INPUT_SPAN_SHIFT))
			return false;
	}
	return true;
}

static bool has_wide_router(const struct layer_desc *desc)
{
	for (uint32_t i = 0; desc->shared_gate && i < desc->hidden; i++)
		if (bf16_to_f32(f32_to_bf16(desc->shared_gate[i])) != desc->shared_gate[i])
			return true;
	return desc->router.weight.dtype != DTYPE_BF16;
}

static int note_stacks(struct shape *shape, const struct layer_desc *desc, struct error *err)
{
	static const struct experts none;
	const struct experts *routed = layer_holds_experts(desc) ? &desc->routed : &none, *shared = &desc->shared;
	const bool gated = shape->gated;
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
			if (note_matrix(shape, layouts, uses[i].stack, index, err) < 0)
				return -EINVAL;
		shape->transforms |= stack_has_transforms(uses[i].stack, uses[i].count);
	}

	const bool one_first_gemm = !gated || gate_and_up_match(routed);

	shape->transforms |= !one_first_gemm || (gated && !gate_and_up_match(shared));
	shape->rounds_in_gemm = shape->routed_layouts == 1U << LAYOUT_FP8 && one_first_gemm &&
				rounds_by_span(&routed->down, routed->count);
	shape->fusable = __builtin_popcount(shape->routed_layouts) == 1 && one_first_gemm &&
			 (shape->rounds_in_gemm || !stack_has_transforms(&routed->down, routed->count));
	return 0;
}

int shape_of(const struct layer_desc *desc, struct shape *ret, struct error *err)
{
	const struct experts *routed = &desc->routed, *shared = &desc->shared;

	int r = layer_check(desc, err);
	if (r < 0)
		return r;
	*ret = (struct shape){
		.hidden = desc->hidden,
		.experts = layer_experts(desc),
		.identity_experts = desc->identity_experts,
		.width = routed->width,
		.shared_width = shared->count ? shared->width : 0,
		.latent = desc->latent,
		.gated = activation_is_gated(desc->activation.kind),
		.shared_gate = desc->shared_gate != NULL,
		.norms = desc->router.pre_norm || routed->pre_norm || (routed->post_norm && !desc->latent) ||
			 shared->pre_norm,
		.routed_norm = routed->pre_norm != NULL,
		.weighs_inputs = desc->weigh_inputs,
		.transforms = desc->weigh_inputs,
		.wide_router = has_wide_router(desc),
		.kind = HASH_START,
	};
	r = note_stacks(ret, desc, err);
	if (r < 0)
		return r;

	const uint32_t facts[] = { desc->router.top_k, desc->router.score, desc->activation.kind,
				   ret->norms,	       ret->transforms,	   ret->fusable };
	ret->kind = hash_add(ret->kind, facts, sizeof facts);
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

uint32_t shape_rounded_spans(const struct shape *shape)
{
	return shape->rounds_in_gemm ? row_pitch(shape->width) >> INPUT_SPAN_SHIFT : 0;
}

/* ---- Tiles and grids ---- */

enum gemm_tile plan_last_tile(enum tactic tactic, uint32_t layouts)
{
	const bool quantized = layouts >> LAYOUT_F16 > 1;

	if (layouts >> LAYOUT_GGUF & 1)
		return GEMM_TILE_64;
	if (tactic >= TACTIC_WGMMA)
		return quantized ? GEMM_TILE_128 : GEMM_TILE_192;
	return quantized ? GEMM_TILE_64 : GEMM_TILE_128;
}

enum kernel plan_gemm_kernel(enum tactic tactic, enum layout layout, enum gemm_tile tile)
{
#define SMALLEST(X, name, layout) [layout] = KERNEL_##X##_##name##_16,
	static const enum kernel mma[LAYOUT_COUNT] = { [LAYOUT_FP8] = KERNEL_GEMM_e4m3_16,
						       EACH_LAYOUT(GEMM, SMALLEST, SMALLEST, SMALLEST) };
	static const enum kernel wgmma[LAYOUT_COUNT] = { [LAYOUT_FP8] = KERNEL_WGMMA_fp8_16,
							 EACH_LAYOUT(WGMMA, SMALLEST, SMALLEST, SMALLEST) };
#undef SMALLEST

	return (tactic >= TACTIC_WGMMA ? wgmma : mma)[layout] + tile;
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
		return (struct gemm_launch){ tiles, info->stages, info->shared_bytes };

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

struct plan plan_batch(const struct shape *shape, const struct batch_size *size, enum tactic tactic,
		       uint32_t multiprocessors)
{
	uint64_t wanted =
		DIV_ROUND_UP((uint64_t)size->expert_slots * 100, (uint64_t)shape->experts * TILE_FILL_PERCENT);

	return (struct plan){
		.routes_apart = size->rows > ROUTE_MAX_ROWS,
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

struct tile_wave plan_wave(const struct shape *shape, uint32_t slots, enum gemm_tile tile,
			   const struct device_limits *device)
{
	const enum layout layout = shape->routed_layouts ? __builtin_ctz(shape->routed_layouts) : LAYOUT_BF16;
	const struct kernel_info *info = &kernel_table[plan_gemm_kernel(TACTIC_WGMMA, layout, tile)];
	const uint32_t live = MAX(MIN(slots, shape->experts), 1), mean = MAX(DIV_ROUND_UP(slots, live), 1);
	const uint32_t expert_tiles = DIV_ROUND_UP(mean, info->tokens);
	const uint32_t weight_rows = MIN(shape->width << shape->gated, shape_expert_hidden(shape));
	const uint32_t needed = DIV_ROUND_UP(WAVE_ROUNDS * device->multiprocessors * info->resident_blocks,
					     DIV_ROUND_UP(weight_rows, info->weight_rows));
	const uint64_t tile_bytes = sizeof(uint16_t) * row_pitch(shape->width) * MIN(mean, info->tokens);
	const uint64_t fitting = (uint64_t)device->l2_bytes * WAVE_L2_PERCENT / 100 / tile_bytes;
	const uint32_t tiles = MAX(MIN(ROUND_UP(needed, expert_tiles), fitting), 1);

	return (struct tile_wave){ tiles, MIN(DIV_ROUND_UP(tiles, expert_tiles), live) };
}
