#include "kernels/cuda/stages.h"

#include "common/util.h"

static const struct activation identity = { ACTIVATION_IDENTITY };

static void launch_with(struct batch *b, enum kernel kernel, uint64_t blocks, uint32_t shared_bytes, void *params)
{
	if (b->result == 0)
		b->result = gpu_launch(b->gpu, kernel, blocks, shared_bytes, params, b->err);
}

static void launch(struct batch *b, enum kernel kernel, uint64_t blocks, void *params)
{
	launch_with(b, kernel, blocks, kernel_table[kernel].shared_bytes, params);
}

/* ---- Rows ---- */

static struct row_buffer rows_at(const struct batch *b, struct row_offsets at, uint32_t cols)
{
	return (struct row_buffer){ at.exact ? on_device(b, at.exact) : NULL,
				    at.narrow ? on_device(b, at.narrow) : NULL, cols, row_pitch(cols) };
}

static struct row_buffer only_exact(struct row_buffer rows)
{
	rows.narrow = NULL;
	return rows;
}

static struct row_buffer hidden_rows(const struct batch *b, struct row_offsets at)
{
	return rows_at(b, at, b->weights->shape.hidden);
}

static struct row_buffer expert_rows(const struct batch *b, struct row_offsets at)
{
	return rows_at(b, at, shape_expert_hidden(&b->weights->shape));
}

static uint32_t blocks_per_row(const struct batch *b)
{
	return DIV_ROUND_UP(MAX(b->weights->shape.hidden, b->weights->shape.latent), ROW_BLOCK_COLUMNS);
}

static const float *shared_logits(const struct batch *b)
{
	const struct shape *shape = &b->weights->shape;

	return shape->shared_gate ? on_device(b, b->at->logits + sizeof(float) * shape->experts) : NULL;
}

/* Returns `to`. */
static struct row_buffer normalize(struct batch *b, struct row_buffer to, struct row_buffer from, const float *norm,
				   const float *gates, uint32_t rows)
{
	launch(b, KERNEL_NORMALIZE, rows,
	       &(struct normalize_params){ from.exact, to, norm, gates, shape_logit_columns(&b->weights->shape),
					   b->weights->norm_epsilon, b->weights->shape.compute });
	return to;
}

/* ---- Projections ---- */

/* Who passes through a projection: the sorted slots, or each row of OP_LAYER. */
struct places {
	struct token_list tokens;
	const struct slot *slots; /* NULL for rows */
	uint32_t count;		  /* of either */
	enum gemm_tile tile;
};

struct pass {
	struct row_buffer from, to;
	bool by_row, weighted; /* as in struct transform_params */
	enum target target;    /* TARGET_COUNT for none */
	struct activation activation;
	enum gate_source gate;
};

static struct token_input transform(struct batch *b, const struct places *places, const struct pass *pass,
				    const struct device_transform *transforms, bool rounds)
{
	struct transform_params params = {
		.slots = places->slots,
		.transforms = transforms,
		.from = pass->from,
		.values = on_device(b, b->at->transformed),
		.scales = rounds ? on_device(b, b->at->input_scales) : NULL,
		.pitch = pass->from.pitch,
		.by_row = pass->by_row,
		.weighted = pass->weighted,
		.compute = b->weights->shape.compute,
	};

	launch(b, KERNEL_TRANSFORM, places->count, &params);
	return (struct token_input){ params.values, params.scales, params.pitch };
}

static uint32_t rank_for(const struct batch *b, const struct projection *projection, enum target target)
{
	return target == TARGET_COUNT ? 0 : MAX(b->ranks[target], b->ranks[target + projection->parts - 1]);
}

static void shrink(struct batch *b, const struct gemm_params *gemm, uint32_t parts, uint32_t rank)
{
	const uint64_t fragments = (uint64_t)gemm->tokens.n_tiles * (gemm->tokens.tile_tokens / FRAGMENT);

	launch(b, KERNEL_SHRINK, fragments * parts * (rank / FRAGMENT),
	       &(struct shrink_params){ gemm->tokens, gemm->input, gemm->updates, parts, rank, gemm->k_tiles,
					b->weights->shape.compute });
}

static void project(struct batch *b, const struct places *places, const struct projection *projection,
		    const struct pass *pass)
{
	const uint32_t rank = rank_for(b, projection, pass->target);
	struct gemm_params params = {
		.tokens = places->tokens,
		.input = { pass->from.narrow, NULL, pass->from.pitch, pass->by_row },
		.matrices = projection->matrices,
		.bias = projection->bias,
		.output = pass->to,
		.row_tiles = projection->row_tiles,
		.k_tiles = projection->k_tiles,
		.activation = pass->activation,
		.gate = pass->gate,
	};

	/* An adapter sees the input weighted, but not yet transformed. */
	if (pass->weighted && (rank || !projection->transforms))
		params.input = transform(b, places, pass, NULL, false);
	if (rank) {
		params.updates = (struct token_updates){ b->adapters, on_device(b, b->at->shrunk), pass->target };
		shrink(b, &params, projection->parts, rank);
	}
	if (projection->transforms)
		params.input = transform(b, places, pass, projection->transforms, projection->rounds);

	for (enum layout layout = 0; layout < LAYOUT_COUNT; layout++) {
		if (!(projection->layouts >> layout & 1))
			continue;

		const enum kernel kernel = plan_gemm_kernel(b->plan.tactic, layout, places->tile);
		const uint64_t across =
			DIV_ROUND_UP(projection->row_tiles * PACK_TILE, kernel_table[kernel].weight_rows);
		const struct gemm_launch plan = plan_launch(kernel, places->tokens.n_tiles * across, &b->gpu->limits);

		params.stages = plan.stages;
		launch_with(b, kernel, plan.blocks, plan.shared_bytes, &params);
	}
}

static void run_mlp(struct batch *b, const struct places *places, const struct mlp *mlp, struct row_buffer from,
		    struct row_buffer to)
{
	const struct shape *shape = &b->weights->shape;
	const bool routed = places->slots != NULL;
	const enum target gate = routed ? TARGET_GATE : TARGET_SHARED_GATE, up = gate + 1, down = gate + 2;
	struct row_buffer activations = rows_at(b, b->at->activations, routed ? shape->width : shape->shared_width);
	struct pass pass = { from, only_exact(activations), true, routed && shape->weighs_inputs, gate, identity };

	if (mlp->gate.parts)
		project(b, places, &mlp->gate, &pass);
	else if (!mlp->down.transforms)
		activations.exact = NULL;
	pass.to = activations;
	pass.activation = b->weights->activation;
	pass.gate = mlp->gate.parts ? GATE_IN_OUTPUT : mlp->up.parts == 2 ? GATE_INTERLEAVED : GATE_NONE;
	pass.target = pass.gate == GATE_INTERLEAVED ? gate : up;
	project(b, places, &mlp->up, &pass);
	project(b, places, &mlp->down, &(struct pass){ activations, to, .target = down, .activation = identity });
}

static struct places layer_rows(const struct batch *b)
{
	const uint32_t rows = b->size.layer_rows, tokens = plan_tile_tokens(b->plan.dense);

	return (struct places){ { NULL, NULL, DIV_ROUND_UP(rows, tokens), tokens, rows }, NULL, rows, b->plan.dense };
}

static void project_rows(struct batch *b, const struct projection *projection, struct row_buffer from,
			 struct row_buffer to)
{
	const struct places places = layer_rows(b);

	project(b, &places, projection, &(struct pass){ from, to, .target = TARGET_COUNT, .activation = identity });
}

/* ---- Stages ---- */

static void prepare(struct batch *b)
{
	struct prepare_params params = {
		b->device,	   hidden_rows(b, b->at->x),  expert_rows(b, b->at->expert_x),
		blocks_per_row(b), b->weights->shape.compute,
	};

	if (!b->weights->shape.transforms)
		params.expert_x.exact = NULL;
	launch(b, KERNEL_PREPARE, (uint64_t)b->size.rows * params.blocks_per_row, &params);
}

static void compute_logits(struct batch *b, struct row_buffer x, uint32_t first_column, uint32_t end)
{
	const enum kernel kernel = KERNEL_ROUTER + b->plan.router;
	const struct kernel_info *info = &kernel_table[kernel];
	struct router_params params = {
		.x = x.exact,
		.weight = b->weights->router + (size_t)first_column * x.pitch,
		.bias = b->weights->logit_bias + first_column,
		.logits = (float *)on_device(b, b->at->logits) + first_column,
		.rows = b->size.router_rows,
		.columns = end - first_column,
		.pitch = x.pitch,
		.logit_pitch = shape_logit_columns(&b->weights->shape),
	};

	if (params.columns)
		launch(b, kernel,
		       (uint64_t)DIV_ROUND_UP(params.rows, info->tokens) *
			       DIV_ROUND_UP(params.columns, info->weight_rows),
		       &params);
}

static void route(struct batch *b)
{
	const struct weights *weights = b->weights;
	const uint32_t columns = shape_logit_columns(&weights->shape), rows = b->size.router_rows;
	const uint32_t normed_columns = weights->router_norm ? weights->shape.experts : 0; /* never the shared gate */
	const struct row_buffer x = hidden_rows(b, b->at->x), normed = only_exact(hidden_rows(b, b->at->normed));

	if (weights->router_norm)
		compute_logits(b, normalize(b, normed, x, weights->router_norm, NULL, rows), 0, normed_columns);
	compute_logits(b, x, normed_columns, columns);
	launch_with(b, KERNEL_TOP_K, rows, plan_top_k_shared_bytes(b->device.experts, weights->rule.n_groups),
		    &(struct top_k_params){ b->device, weights->rule, on_device(b, b->at->logits),
					    in_pinned(b, b->at->host_logits), columns });
}

static void measure_health(struct batch *b)
{
	launch(b, KERNEL_HEALTH, b->chunks,
	       &(struct health_params){ b->device, in_pinned(b, b->at->scored), in_pinned(b, b->at->squared_logsumexp),
					in_pinned(b, b->at->probability), b->weights->rule.score });
}

/* Only the device knows the routing, so the grids cover the worst case, and spare blocks return at once. */
static struct places sort(struct batch *b)
{
	const uint32_t tokens = plan_tile_tokens(b->plan.routed);
	struct sort_params params = {
		.batch = b->device,
		.rows = on_device(b, b->at->place_rows),
		.tiles = on_device(b, b->at->tiles),
		.n_slots = b->size.slots,
		.n_tiles = plan_max_tiles(b->size.expert_slots, b->device.experts, tokens),
		.tile_tokens = tokens,
	};

	launch_with(b, KERNEL_SORT, DIV_ROUND_UP(params.n_slots, SORT_THREADS),
		    plan_sort_shared_bytes(b->device.experts), &params);
	return (struct places){
		{ params.tiles, params.rows, params.n_tiles, tokens }, b->device.slots, params.n_slots, b->plan.routed
	};
}

static struct slot_results run_routed(struct batch *b)
{
	const struct weights *weights = b->weights;
	const struct row_buffer x = hidden_rows(b, b->at->x), input = expert_rows(b, b->at->expert_x);
	const struct slot_results results = { expert_rows(b, b->at->results), weights->shape.weighs_inputs };
	const struct places places = sort(b);

	if (b->size.layer_rows && weights->routed.pre_norm)
		normalize(b, input, x, weights->routed.pre_norm, NULL, b->size.layer_rows);
	if (b->size.layer_rows && weights->shape.latent)
		project_rows(b, &weights->to_latent, x, input);
	run_mlp(b, &places, &weights->routed, input, results.rows);
	return results;
}

/* For a layer with a norm or a projection after the sum of a row's slots. */
static const float *finish_routed(struct batch *b, struct slot_results results)
{
	const struct weights *weights = b->weights;
	const struct row_buffer routed = hidden_rows(b, b->at->routed);
	const struct row_buffer sums = weights->shape.latent ? expert_rows(b, b->at->expert_x) : routed;

	launch(b, KERNEL_COMBINE, (uint64_t)b->size.layer_rows * blocks_per_row(b),
	       &(struct combine_params){ b->device, results, sums, blocks_per_row(b), weights->shape.compute });
	if (weights->shape.latent)
		project_rows(b, &weights->from_latent, sums, routed);
	else
		normalize(b, routed, sums, weights->routed.post_norm, NULL, b->size.layer_rows);
	return routed.exact;
}

static const float *run_shared(struct batch *b)
{
	const struct mlp *mlp = &b->weights->shared;
	const struct places places = layer_rows(b);
	const struct row_buffer output = hidden_rows(b, b->at->shared);
	struct row_buffer input = hidden_rows(b, b->at->x);

	if (mlp->pre_norm)
		input = normalize(b, hidden_rows(b, b->at->normed), input, mlp->pre_norm, NULL, places.count);
	run_mlp(b, &places, mlp, input, output);
	if (mlp->post_norm)
		normalize(b, output, output, mlp->post_norm, shared_logits(b), places.count);
	return output.exact;
}

static void run_experts(struct batch *b)
{
	const struct weights *weights = b->weights;
	const struct shape *shape = &weights->shape;
	struct finish_params finish = {
		.batch = b->device,
		.results = run_routed(b),
		.shared_logits = weights->shared.post_norm ? NULL : shared_logits(b),
		.hidden = shape->hidden,
		.pitch = row_pitch(shape->hidden),
		.logit_pitch = shape_logit_columns(shape),
		.blocks_per_row = blocks_per_row(b),
	};

	if (b->size.layer_rows && (shape->latent || weights->routed.post_norm))
		finish.routed = finish_routed(b, finish.results);
	if (b->size.layer_rows && shape->shared_width)
		finish.shared = run_shared(b);
	launch(b, KERNEL_FINISH, (uint64_t)b->size.rows * finish.blocks_per_row, &finish);
}

void launch_stages(struct batch *b)
{
	prepare(b);
	if (b->size.router_rows)
		route(b);
	if (b->chunks)
		measure_health(b);
	if (b->size.expert_slots)
		run_experts(b);
}
