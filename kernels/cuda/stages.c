#include "kernels/cuda/stages.h"

#include "common/util.h"
#include "kernels/cuda/mlp.h"

/* ---- Rows ---- */

static struct row_buffer hidden_rows(struct cuda_batch *b, struct row_arrays at)
{
	return rows_at(b, at, b->size.rows, b->weights->shape.hidden);
}

static struct row_buffer expert_rows(struct cuda_batch *b, struct row_arrays at)
{
	return rows_at(b, at, b->size.rows, shape_expert_hidden(&b->weights->shape));
}

static uint32_t blocks_per_row(const struct cuda_batch *b)
{
	return DIV_ROUND_UP(MAX(b->weights->shape.hidden, b->weights->shape.latent), ROW_BLOCK_COLUMNS);
}

static float *all_logits(struct cuda_batch *b)
{
	return device_array(b, b->at->logits, b->size.router_rows,
			    sizeof(float) * shape_logit_columns(&b->weights->shape));
}

static const float *shared_logits(struct cuda_batch *b)
{
	const struct shape *shape = &b->weights->shape;

	return shape->shared_gate ? all_logits(b) + shape->experts : NULL;
}

/* Returns `to`. */
static struct row_buffer normalize(struct cuda_batch *b, struct row_buffer to, struct row_buffer from,
				   image_offset norm, const float *gates, uint32_t rows)
{
	launch(b, KERNEL_NORMALIZE, rows,
	       &(struct normalize_params){ from.exact, to, in_image(b, norm), gates,
					   shape_logit_columns(&b->weights->shape), b->weights->norm_epsilon,
					   b->weights->shape.compute });
	return to;
}

static struct places layer_rows(const struct cuda_batch *b, const struct token_pool *pool)
{
	const uint32_t rows = b->size.layer_rows, tokens = plan_tile_tokens(b->plan.dense);

	return (struct places){
		{ NULL, NULL, DIV_ROUND_UP(rows, tokens), tokens, rows }, NULL, rows, b->plan.dense, pool
	};
}

static void project_rows(struct cuda_batch *b, const struct projection *projection, struct row_buffer from,
			 struct row_buffer to)
{
	const struct places places = layer_rows(b, &b->at->routed_pool);

	launch_projection(b, &places, projection, from, to);
}

static void hand_over(struct cuda_batch *b, CUstream from, CUstream to)
{
	if (b->result == 0)
		b->result = gpu_hand_over(b->gpu, from, to, b->err);
	b->after_kernel = false;
}

/* ---- Routing ---- */

static struct view exact_view(struct row_buffer rows)
{
	return (struct view){ DTYPE_F32, (uintptr_t)rows.exact, sizeof(float) * rows.pitch };
}

static bool routes_in_one_launch(const struct cuda_batch *b)
{
	return !b->plan.routes_apart && !b->weights->router_norm && b->device.experts <= ROUTE_MAX_EXPERTS;
}

/* Says whether the router's rows are all BF16, at multiples of `alignment`. */
static bool routes_bf16(const struct cuda_batch *b, uint32_t alignment)
{
	for (uint32_t i = 0; i < b->device.n_segments && op_table[b->segments[i]->op].routes; i++) {
		const struct view *x = &b->segments[i]->x;

		if (x->dtype != DTYPE_BF16 || (x->address | x->stride) % alignment)
			return false;
	}
	return true;
}

/* Says whether the rounded copy of x is as good as the exact one for moe_router. */
static bool narrow_copy_is_exact(const struct cuda_batch *b)
{
	return b->weights->shape.compute == DTYPE_BF16 && routes_bf16(b, 1);
}

static struct prepare_step prepare_step(struct cuda_batch *b)
{
	const struct shape *shape = &b->weights->shape;
	struct prepare_step step = {
		hidden_rows(b, b->at->x), expert_rows(b, b->at->expert_x),	   b->size.rows, blocks_per_row(b),
		shape->compute,		  b->device.uploaded ? NULL : b->adapters,
	};

	if (!shape->transforms && shape->width && !shape->identity_experts) {
		step.expert_x.exact = NULL;
		if (!shape->norms && (routes_in_one_launch(b) || narrow_copy_is_exact(b)))
			step.x.exact = NULL;
	}
	return step;
}

/* For some of the logits' columns. Its input is left to the caller. */
static struct router_step router_step(struct cuda_batch *b, uint32_t first_column, uint32_t end)
{
	const struct shape *shape = &b->weights->shape;
	const enum dtype dtype = shape->wide_router ? DTYPE_F32 : DTYPE_BF16;
	const uint64_t stride = dtype_size(dtype) * row_pitch(shape->hidden);

	return (struct router_step){
		.weight = { dtype, (uintptr_t)in_image(b, b->weights->router) + first_column * stride, stride },
		.bias = (const float *)in_image(b, b->weights->logit_bias) + first_column,
		.logits = all_logits(b) + first_column,
		.rows = b->size.router_rows,
		.columns = end - first_column,
		.hidden = shape->hidden,
		.logit_pitch = shape_logit_columns(shape),
	};
}

static struct top_k_step top_k_step(struct cuda_batch *b)
{
	const struct weights *weights = b->weights;
	const uint32_t rows = b->size.router_rows;
	struct routing_rule rule = weights->rule;

	rule.select_bias = in_image(b, weights->select_bias);
	rule.expert_scale = in_image(b, weights->expert_scale);
	rule.token_experts = in_image(b, weights->token_experts);
	return (struct top_k_step){ rule, all_logits(b),
				    pinned_array(b, b->at->host_logits, rows, sizeof(float) * b->device.experts), rows,
				    shape_logit_columns(&weights->shape) };
}

/* Only the device knows the routing, so the grids cover the worst case, and spare blocks return at once. */
static struct sort_step sort_step(struct cuda_batch *b)
{
	const uint32_t tokens = plan_tile_tokens(b->plan.routed), spans = shape_rounded_spans(&b->weights->shape);
	const uint32_t tiles = plan_max_tiles(b->size.expert_slots, b->device.experts, tokens);

	if (!b->weights->shape.width || !b->size.expert_slots)
		return (struct sort_step){ 0 };
	return (struct sort_step){
		.rows = device_array(b, b->at->place_rows, b->size.slots, sizeof(uint32_t)),
		.tiles = device_array(b, b->at->tiles, tiles, sizeof(struct token_tile)),
		.queue = { device_array(b, b->at->queue_head, 1, sizeof(struct queue_head)),
			   device_array(b, b->at->finished, tiles, sizeof(uint32_t)),
			   device_array(b, b->at->span_arrivals, tiles, sizeof(uint32_t) * spans), spans },
		.n_slots = b->size.slots,
		.n_tiles = tiles,
		.tile_tokens = tokens,
	};
}

static struct route_params route_params(struct cuda_batch *b)
{
	return (struct route_params){
		b->device,     prepare_step(b), router_step(b, 0, shape_logit_columns(&b->weights->shape)),
		top_k_step(b), sort_step(b),	b->device.counts + LAYER_MAX_EXPERTS,
	};
}

static uint64_t router_blocks(const struct router_step *step, uint32_t tile_rows, uint32_t tile_columns)
{
	return (uint64_t)DIV_ROUND_UP(step->rows, tile_rows) * DIV_ROUND_UP(step->columns, tile_columns);
}

static void route_in_one_launch(struct cuda_batch *b, struct route_params *params)
{
	const uint64_t row_blocks = (uint64_t)b->size.rows * params->prepare.blocks_per_row;
	const uint64_t blocks = router_blocks(&params->router, ROUTE_TILE_ROWS, ROUTE_TILE_COLUMNS) +
				DIV_ROUND_UP(row_blocks, ROUTE_THREADS / ROW_THREADS);

	params->router.x_is_narrow =
		params->router.hidden % ROW_THREAD_COLUMNS == 0 && routes_bf16(b, sizeof(uint16_t[ROW_THREAD_COLUMNS]));
	launch_with(b, KERNEL_ROUTE, blocks, ROUTE_SHARED_BYTES(b->device.experts, b->weights->rule.n_groups), params);
}

static void compute_logits(struct cuda_batch *b, struct row_buffer x, uint32_t first_column, uint32_t end)
{
	struct router_step step = router_step(b, first_column, end);

	step.x_is_narrow = x.narrow && narrow_copy_is_exact(b);
	step.x = step.x_is_narrow ? (struct view){ DTYPE_BF16, (uintptr_t)x.narrow, sizeof(uint16_t) * x.pitch }
				  : exact_view(x);
	step.hidden = ROUND_UP(step.hidden, ROW_THREAD_COLUMNS); /* Scratch rows are padded with zeros. */
	if (step.columns)
		launch(b, KERNEL_ROUTER, router_blocks(&step, ROUTER_TILE_ROWS, ROUTER_TILE_COLUMNS), &step);
}

static void choose_experts(struct cuda_batch *b, struct route_params *params)
{
	const struct weights *weights = b->weights;
	const uint32_t rows = b->size.router_rows;
	const uint32_t normed_columns = weights->router_norm ? weights->shape.experts : 0; /* never the shared gate */
	const struct row_buffer x = hidden_rows(b, b->at->x), normed = only_exact(hidden_rows(b, b->at->normed));

	if (weights->router_norm)
		compute_logits(b, normalize(b, normed, x, weights->router_norm, NULL, rows), 0, normed_columns);
	compute_logits(b, x, normed_columns, params->router.columns);
	launch_with(b, KERNEL_TOP_K, rows, TOP_K_SHARED_BYTES(b->device.experts, weights->rule.n_groups), params);
}

/* ---- Experts ---- */

static struct places sorted_slots(struct cuda_batch *b)
{
	const struct sort_step sort = sort_step(b);

	return (struct places){
		{ sort.tiles, sort.rows, sort.n_tiles, sort.tile_tokens },
		b->device.slots,
		sort.n_slots,
		b->plan.routed,
		&b->at->routed_pool,
		sort.queue,
	};
}

/* Gives the caller, who runs the routed experts, the routing in host memory and zeroed rows for their sums. */
static void export_routing(struct cuda_batch *b, struct row_buffer input, struct row_buffer sums)
{
	const uint64_t offset = checked_offset(b, b->at->host_slots, b->size.slots, sizeof(struct slot));
	struct slot *slots = (struct slot *)((uint8_t *)b->scratch->pinned.host + offset);
	const struct routed_rows routed = { &slots->weight, sizeof *slots / sizeof slots->weight, exact_view(input),
					    exact_view(sums) };

	if (b->result == 0)
		b->result = CUDA_CALL(b->err, MemsetD8Async, routed.sums.address, 0, b->size.rows * routed.sums.stride,
				      b->stream);
	if (b->result == 0)
		b->result = CUDA_CALL(b->err, MemcpyDtoHAsync, slots, (uintptr_t)b->device.slots,
				      b->size.slots * sizeof *slots, b->stream);
	b->given->routed = routed;
	b->after_kernel = false;
}

static struct slot_results routed_results(struct cuda_batch *b)
{
	const struct shape *shape = &b->weights->shape;
	const uint32_t count = shape->width ? b->size.slots : b->size.rows;

	return (struct slot_results){ rows_at(b, b->at->results, count, shape_expert_hidden(shape)),
				      shape->identity_experts ? hidden_rows(b, b->at->x).exact : NULL,
				      shape->weighs_inputs, !shape->width };
}

static void run_routed(struct cuda_batch *b)
{
	const struct weights *weights = b->weights;
	const struct row_buffer x = hidden_rows(b, b->at->x), input = expert_rows(b, b->at->expert_x);
	const struct places places = sorted_slots(b);

	if (b->size.layer_rows && weights->routed.pre_norm)
		normalize(b, input, x, weights->routed.pre_norm, NULL, b->size.layer_rows);
	if (b->size.layer_rows && weights->shape.latent)
		project_rows(b, &weights->to_latent, x, input);
	if (weights->shape.width)
		launch_mlp(b, &places, &weights->routed, input, routed_results(b).rows);
	else
		export_routing(b, input, routed_results(b).rows);
}

/* For a layer with a norm or a projection after the sum of a row's slots. */
static const float *finish_routed(struct cuda_batch *b, struct slot_results results)
{
	const struct weights *weights = b->weights;
	const struct row_buffer routed = hidden_rows(b, b->at->routed);
	const struct row_buffer sums = weights->shape.latent ? expert_rows(b, b->at->expert_x) : routed;

	launch(b, KERNEL_COMBINE, (uint64_t)b->size.layer_rows * blocks_per_row(b),
	       &(struct combine_params){ b->device, results, sums, blocks_per_row(b), weights->shape.compute });
	if (weights->routed.post_norm)
		normalize(b, sums, sums, weights->routed.post_norm, NULL, b->size.layer_rows);
	if (weights->shape.latent)
		project_rows(b, &weights->from_latent, sums, routed);
	return routed.exact;
}

/* On the other stream, so that it fills the time that routing leaves the memory idle. */
static void start_shared(struct cuda_batch *b)
{
	const struct mlp_weights *mlp = &b->weights->shared;
	const struct places places = layer_rows(b, &b->at->shared_pool);
	const struct row_buffer output = hidden_rows(b, b->at->shared);
	const struct stream_pair *streams = &b->gpu->streams;
	struct row_buffer input = hidden_rows(b, b->at->x);

	hand_over(b, streams->main, streams->beside);
	b->stream = streams->beside;
	if (mlp->pre_norm)
		input = normalize(b, hidden_rows(b, b->at->normed), input, mlp->pre_norm, NULL, places.count);
	launch_mlp(b, &places, mlp, input, output);
	if (mlp->post_norm)
		normalize(b, output, output, mlp->post_norm, shared_logits(b), places.count);
	b->stream = streams->main;
	b->after_kernel = false;
}

static bool runs_shared(const struct cuda_batch *b)
{
	return b->size.layer_rows && b->weights->shape.shared_width;
}

/* ---- Stages ---- */

static struct health_step health_step(struct cuda_batch *b)
{
	return (struct health_step){
		b->chunks,
		b->weights->rule.score,
		pinned_array(b, b->at->scored, b->chunks, sizeof(uint32_t)),
		pinned_array(b, b->at->squared_logsumexp, b->chunks, sizeof(double)),
		pinned_array(b, b->at->probability, b->chunks, sizeof(float) * b->device.experts),
	};
}

/* For a batch that runs no expert. This must not be chained, since the last kernel may have made the logits. */
static void measure_health(struct cuda_batch *b)
{
	b->after_kernel = false;
	launch(b, KERNEL_FINISH, b->chunks, &(struct finish_params){ b->device, health_step(b) });
}

static void finish_rows(struct cuda_batch *b)
{
	const struct weights *weights = b->weights;
	const struct shape *shape = &weights->shape;
	struct finish_params finish = {
		.batch = b->device,
		.health = health_step(b),
		.results = routed_results(b),
		.shared_logits = weights->shared.post_norm ? NULL : shared_logits(b),
		.hidden = shape->hidden,
		.pitch = row_pitch(shape->hidden),
		.logit_pitch = shape_logit_columns(shape),
		.blocks_per_row = blocks_per_row(b),
	};

	if (b->size.layer_rows && (shape->latent || weights->routed.post_norm))
		finish.routed = finish_routed(b, finish.results);
	if (runs_shared(b)) {
		hand_over(b, b->gpu->streams.beside, b->stream);
		finish.shared = hidden_rows(b, b->at->shared).exact;
	}
	launch(b, KERNEL_FINISH, b->chunks + (uint64_t)b->size.rows * finish.blocks_per_row, &finish);
}

/* The shared expert starts as early as it can. One with norms needs the router's logits, and the room of its normed
 * input. */
static void route_apart(struct cuda_batch *b, struct route_params *params)
{
	const bool after_router = b->weights->shape.norms || b->weights->shared.post_norm;

	launch(b, KERNEL_PREPARE, (uint64_t)b->size.rows * params->prepare.blocks_per_row, params);
	if (runs_shared(b) && !after_router)
		start_shared(b);
	if (b->size.router_rows)
		choose_experts(b, params);
	if (runs_shared(b) && after_router)
		start_shared(b);
	if (params->sort.n_slots)
		launch_with(b, KERNEL_SORT, DIV_ROUND_UP(params->sort.n_slots, ROUTE_THREADS),
			    SORT_SHARED_BYTES(b->device.experts), params);
}

static void route(struct cuda_batch *b)
{
	struct route_params params = route_params(b);

	if (!routes_in_one_launch(b)) {
		route_apart(b, &params);
		return;
	}
	route_in_one_launch(b, &params);
	if (runs_shared(b))
		start_shared(b);
}

void launch_stages(struct cuda_batch *b, unsigned stages)
{
	if (stages & STAGE_ROUTE)
		route(b);
	if (stages & STAGE_EXPERTS && b->size.expert_slots)
		run_routed(b);
	if (stages & STAGE_FINISH && b->size.expert_slots)
		finish_rows(b);
	else if (stages & STAGE_FINISH)
		measure_health(b);
}
