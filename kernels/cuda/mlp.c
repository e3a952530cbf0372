#include "kernels/cuda/mlp.h"

#include "common/util.h"

/* About so many blocks of a small GEMM fit on a multiprocessor at once. */
#define EARLY_BLOCKS 3

static const struct activation identity = { ACTIVATION_IDENTITY };

struct gemm_pass {
	struct row_buffer from, to;
	bool by_row, weighted; /* as in struct transform_params */
	enum target target;    /* TARGET_COUNT for none */
	struct activation activation;
	enum gate_source gate;
	bool follows_gemm;		 /* so that the tiles are older than the kernel before it */
	struct output_rounding rounding; /* of its output, for the GEMM after it */
	struct token_input rounded;	 /* the input, if the GEMM before it has transformed that already */
};

static struct token_input transform(struct cuda_batch *b, const struct places *places, const struct gemm_pass *pass,
				    const struct device_transform *transforms, bool rounds)
{
	const uint64_t values = (uint64_t)places->count * pass->from.pitch;
	struct transform_params params = {
		.slots = places->slots,
		.transforms = transforms,
		.from = pass->from,
		.values = device_array(b, places->pool->transformed, values, sizeof(uint16_t)),
		.pitch = pass->from.pitch,
		.by_row = pass->by_row,
		.weighted = pass->weighted,
		.as_codes = b->plan.tactic >= TACTIC_WGMMA,
		.compute = b->weights->shape.compute,
	};

	if (rounds)
		params.scales = device_array(b, places->pool->input_scales, values >> INPUT_SPAN_SHIFT, sizeof(float));
	launch(b, KERNEL_TRANSFORM, places->count, &params);
	return (struct token_input){ params.values, params.scales, params.pitch };
}

static uint32_t rank_for(const struct cuda_batch *b, const struct projection *projection, enum target target)
{
	return target == TARGET_COUNT ? 0 : MAX(b->ranks[target], b->ranks[target + projection->parts - 1]);
}

static void shrink(struct cuda_batch *b, const struct gemm_params *gemm, uint32_t parts, uint32_t rank)
{
	const uint64_t fragments = (uint64_t)gemm->tokens.n_tiles * (gemm->tokens.tile_tokens / FRAGMENT);

	launch(b, KERNEL_SHRINK, fragments * parts * (rank / FRAGMENT),
	       &(struct shrink_params){ gemm->tokens, gemm->input, gemm->updates, parts, rank, gemm->k_tiles,
					b->weights->shape.compute });
}

/* A row that every expert would transform alike is transformed once. */
static struct token_input transform_input(struct cuda_batch *b, const struct places *places,
					  const struct projection *projection, const struct gemm_pass *pass)
{
	const bool by_row = places->slots && projection->transforms_alike && pass->by_row && !pass->weighted;
	const struct places rows = { .count = b->size.rows, .pool = places->pool };
	struct token_input input =
		transform(b, by_row ? &rows : places, pass, in_image(b, projection->transforms), projection->rounds);

	input.by_row = by_row;
	return input;
}

/* Only the blocks that can start under the kernel before gain by it. */
static uint32_t early_blocks(const struct cuda_batch *b, const struct places *places, const struct gemm_pass *pass)
{
	const bool tiles_known = pass->follows_gemm || !places->slots;

	return tiles_known && b->plan.tactic != TACTIC_MMA_SYNC
		       ? EARLY_BLOCKS * b->gpu->properties.limits.multiprocessors
		       : 0;
}

/* Launches what must come before a GEMM, and describes that. */
static struct gemm_params prepare_gemm(struct cuda_batch *b, const struct places *places,
				       const struct projection *projection, const struct gemm_pass *pass)
{
	const uint32_t rank = rank_for(b, projection, pass->target);
	struct gemm_params params = {
		.tokens = places->tokens,
		.input = { pass->from.narrow, NULL, pass->from.pitch, pass->by_row },
		.matrices = in_image(b, projection->matrices),
		.bias = in_image(b, projection->bias),
		.output = pass->to,
		.row_tiles = projection->row_tiles,
		.k_tiles = projection->k_tiles,
		.activation = pass->activation,
		.gate = pass->gate,
		.early_blocks = early_blocks(b, places, pass),
	};

	/* An adapter sees the input weighted, but not yet transformed. */
	if (pass->weighted && (rank || !projection->transforms))
		params.input = transform(b, places, pass, NULL, false);
	if (rank) {
		uint16_t *shrunk =
			device_array(b, places->pool->shrunk, places->count, sizeof(uint16_t[2][ADAPTER_MAX_RANK]));

		params.updates = (struct token_updates){ b->adapters, shrunk, pass->target };
		shrink(b, &params, projection->parts, rank);
	}
	if (projection->transforms)
		params.input = pass->rounded.values ? pass->rounded : transform_input(b, places, projection, pass);
	return params;
}

/* For the mma.sync kernels, `params` holds just one GEMM. */
static void launch_gemms(struct cuda_batch *b, const struct places *places, uint32_t layouts,
			 struct hopper_params *params)
{
	for (enum layout layout = 0; layout < LAYOUT_COUNT; layout++) {
		if (!(layouts >> layout & 1))
			continue;

		const enum kernel kernel = plan_gemm_kernel(b->plan.tactic, layout, places->tile);
		const uint32_t rows = kernel_table[kernel].weight_rows;
		const uint64_t across = DIV_ROUND_UP(params->gemms[0].row_tiles * PACK_TILE, rows) +
					DIV_ROUND_UP(params->gemms[1].row_tiles * PACK_TILE, rows);
		const struct gemm_launch plan =
			plan_launch(kernel, places->tokens.n_tiles * across, &b->gpu->properties.limits);

		params->gemms[0].layout = params->gemms[1].layout = layout;
		params->stages = plan.stages;
		launch_with(b, kernel, plan.blocks, plan.shared_bytes,
			    kernel < KERNEL_FIRST_HOPPER ? (void *)params->gemms : params);
	}
}

static void project(struct cuda_batch *b, const struct places *places, const struct projection *projection,
		    const struct gemm_pass *pass)
{
	struct hopper_params params = {
		.gemms = { prepare_gemm(b, places, projection, pass) },
		.queue = places->queue,
		.rounding = pass->rounding,
		.wave_tiles = places->tokens.n_tiles,
	};

	params.queue.head = NULL;
	launch_gemms(b, places, projection->layouts, &params);
}

static void project_fused(struct cuda_batch *b, const struct places *places, const struct mlp_weights *mlp,
			  const struct gemm_pass *up, const struct gemm_pass *down)
{
	struct hopper_params params = {
		.gemms = { prepare_gemm(b, places, &mlp->up, up), prepare_gemm(b, places, &mlp->down, down) },
		.queue = places->queue,
		.rounding = up->rounding,
		.wave_tiles =
			plan_wave(&b->weights->shape, b->size.expert_slots, places->tile, &b->gpu->properties.limits)
				.tiles,
	};

	launch_gemms(b, places, mlp->up.layouts, &params);
}

/* The codes go where the narrow activations would have gone. */
static void round_in_gemm(struct cuda_batch *b, const struct places *places, const struct mlp_weights *mlp,
			  uint16_t *codes, struct gemm_pass *up, struct gemm_pass *down)
{
	float *scales = device_array(b, b->at->activation_scales, places->count, sizeof(float) * places->queue.spans);

	up->rounding = (struct output_rounding){ in_image(b, mlp->down.transforms), codes, scales };
	down->rounded = (struct token_input){ codes, scales, up->to.pitch };
}

void launch_mlp(struct cuda_batch *b, const struct places *places, const struct mlp_weights *mlp,
		struct row_buffer from, struct row_buffer to)
{
	const struct shape *shape = &b->weights->shape;
	const bool routed = places->slots != NULL;
	const enum target gate = routed ? TARGET_GATE : TARGET_SHARED_GATE, up = gate + 1, down = gate + 2;
	struct row_buffer activations =
		rows_at(b, places->pool->activations, places->count, routed ? shape->width : shape->shared_width);
	struct gemm_pass pass = { from, only_exact(activations), true, routed && shape->weighs_inputs, gate, identity };

	if (mlp->gate.parts)
		project(b, places, &mlp->gate, &pass);
	else if (!mlp->down.transforms)
		activations.exact = NULL;
	pass.to = mlp->down.transforms && !b->ranks[down] ? only_exact(activations) : activations;
	pass.activation = routed ? b->weights->activation : b->weights->shared_activation;
	pass.gate = mlp->gate.parts ? GATE_IN_OUTPUT : mlp->up.parts == 2 ? GATE_INTERLEAVED : GATE_NONE;
	pass.target = pass.gate == GATE_INTERLEAVED ? gate : up;

	struct gemm_pass down_pass = { activations, to, .target = down, .activation = identity, .follows_gemm = true };
	const bool adjacent = routed && !b->ranks[down]; /* An adapter needs a launch between the GEMMs. */

	if (b->plan.tactic >= TACTIC_WGMMA && adjacent && shape->rounds_in_gemm)
		round_in_gemm(b, places, mlp, activations.narrow, &pass, &down_pass);
	if (b->plan.tactic == TACTIC_FUSED && adjacent && shape->fusable) {
		project_fused(b, places, mlp, &pass, &down_pass);
	} else {
		project(b, places, &mlp->up, &pass);
		project(b, places, &mlp->down, &down_pass);
	}
}

void launch_projection(struct cuda_batch *b, const struct places *places, const struct projection *projection,
		       struct row_buffer from, struct row_buffer to)
{
	project(b, places, projection, &(struct gemm_pass){ from, to, .target = TARGET_COUNT, .activation = identity });
}
