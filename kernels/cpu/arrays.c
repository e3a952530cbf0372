#include "kernels/cpu/arrays.h"

#include "kernels/cpu/stages.h"

struct array_shape array_shape_of(const struct layer_desc *desc)
{
	return (struct array_shape){
		.sizes = layer_sizes(desc),
		.latent = desc->latent,
		.ruled_rows = (desc->routed.up.quantization || desc->allow_bf16_inputs) && !desc->latent &&
			      !desc->weigh_inputs,
		.router_norm = desc->router.pre_norm != NULL,
		.routed_norm = desc->routed.pre_norm != NULL,
		.shared_norm = desc->shared.pre_norm != NULL,
	};
}

static float *take_rows(struct arena *arena, uint64_t rows, uint32_t length)
{
	return rows ? arena_take(arena, rows, pitch(length) * sizeof(float)) : NULL;
}

static struct ruled_input take_ruled_input(struct arena *arena, uint64_t rows, uint32_t length)
{
	struct ruled_input input = { .data = take_rows(arena, rows, length) };

	input.rows = arena_take(arena, rows, sizeof *input.rows);
	return input;
}

/* No job or block has more than `most_rows`. */
static void place_workspace(struct workspace *workspace, const struct array_shape *shape, uint64_t most_rows,
			    struct arena *arena)
{
	const struct layer_sizes *sizes = &shape->sizes;
	const uint64_t block_rows = MIN(most_rows, BLOCK_ROWS), job_rows = MIN(most_rows, GEMM_MAX_ROWS);
	const uint32_t width = MAX(sizes->width, sizes->shared_width), longest = MAX(arrays_x_length(shape), width);

	workspace->route.scores = arena_take(arena, sizes->experts, sizeof(float));
	workspace->route.ranks = arena_take(arena, sizes->experts, sizeof(float));
	workspace->route.groups = arena_take(arena, sizes->experts, sizeof(struct candidate));
	workspace->logits = take_rows(arena, block_rows, sizes->experts);
	workspace->normed = take_rows(arena, shape->router_norm ? block_rows : 0, sizes->hidden);
	workspace->spare = take_rows(arena, 2, longest);
	workspace->gates = take_rows(arena, job_rows, width);
	workspace->inputs[1] = take_ruled_input(arena, job_rows, arrays_x_length(shape));
	workspace->inputs[0] = take_ruled_input(arena, job_rows, longest);
}

static void place_workspaces(struct cpu_batch *batch, const struct array_shape *shape, struct batch_counts size,
			     uint32_t threads, struct arena *arena)
{
	batch->workspaces = arena_take(arena, threads, sizeof *batch->workspaces);
	for (uint32_t i = 0; i < threads; i++) {
		struct workspace workspace = { batch };

		place_workspace(&workspace, shape, MAX(size.rows, size.slots), arena);
		if (batch->workspaces)
			batch->workspaces[i] = workspace;
	}
}

static void place_health(struct cpu_batch *batch, uint32_t experts, struct batch_counts size, struct arena *arena)
{
	batch->probability_sums = arena_take(arena, size.segments, experts * sizeof(double));
	batch->probabilities = arena_take(arena, size.segments, experts * sizeof(float));
	batch->scored = arena_take(arena, size.rows / 32 + size.segments, sizeof *batch->scored);
}

static void place_rows(struct cpu_batch *batch, const struct array_shape *shape, struct batch_counts size,
		       struct arena *arena)
{
	const struct layer_sizes *sizes = &shape->sizes;
	const uint64_t projected = shape->latent ? size.rows : 0;
	struct row_memory *arrays = &batch->arrays;

	batch->rows = arena_take(arena, size.rows, sizeof *batch->rows);
	batch->projected_x = arena_take(arena, projected, sizeof(float *));
	batch->projected_latent = arena_take(arena, projected, sizeof(float *));
	arrays->x = take_rows(arena, size.rows, arrays_x_length(shape));
	arrays->routed_in = take_rows(arena, shape->routed_norm ? size.rows : projected, sizes->expert_hidden);
	arrays->ruled_in = take_rows(arena, shape->ruled_rows ? size.rows : 0, sizes->hidden);
	arrays->shared_in = take_rows(arena, shape->shared_norm ? size.rows : 0, sizes->hidden);
	arrays->shared_out = take_rows(arena, sizes->shared_width ? size.rows : 0, sizes->hidden);
	arrays->logits = arena_take(arena, size.logit_rows, sizes->experts * sizeof(float));
}

static void place_entries(struct cpu_batch *batch, const struct array_shape *shape, struct batch_counts size,
			  struct arena *arena)
{
	const struct layer_sizes *sizes = &shape->sizes;
	const uint64_t shared_rows = sizes->shared_width ? size.rows : 0, visits = sizes->width ? size.slots : 0;
	const uint64_t entries = visits + shared_rows;
	/* An expert's first job costs one entry, and each further job GEMM_MAX_ROWS of them. */
	const uint64_t jobs = MIN(sizes->experts, visits) + (shared_rows > 0) + entries / GEMM_MAX_ROWS;

	batch->cursors = arena_take(arena, sizes->experts, sizeof *batch->cursors);
	batch->jobs = arena_take(arena, jobs, sizeof *batch->jobs);
	batch->ids = arena_take(arena, size.slots, sizeof *batch->ids);
	batch->weights = arena_take(arena, size.slots, sizeof *batch->weights);
	batch->inputs = arena_take(arena, entries, sizeof(float *));
	batch->ruled_inputs = arena_take(arena, entries, sizeof(float *));
	batch->middles = arena_take(arena, entries, sizeof(float *));
	batch->outputs = arena_take(arena, entries, sizeof(float *));
	batch->adapters = arena_take(arena, entries, sizeof(struct cpu_adapter *));
	batch->slot_rows = take_rows(arena, sizes->width ? visits : size.rows, sizes->expert_hidden);
	batch->routed_middles = take_rows(arena, visits, sizes->width);
	batch->shared_middles = take_rows(arena, shared_rows, sizes->shared_width);
	batch->low_ranks = arena_take(arena, entries, sizeof(float) * N_ROLES * ADAPTER_MAX_RANK);
}

void arrays_place(struct cpu_batch *batch, const struct array_shape *shape, struct batch_counts size, uint32_t threads,
		  struct arena *arena)
{
	place_workspaces(batch, shape, size, threads, arena);
	place_health(batch, shape->sizes.experts, size, arena);
	place_rows(batch, shape, size, arena);
	place_entries(batch, shape, size, arena);
}

uint64_t arrays_size(const struct array_shape *shape, struct batch_counts size, uint32_t threads)
{
	struct arena measure = { 0 };

	arrays_place(&(struct cpu_batch){ 0 }, shape, size, threads, &measure);
	return measure.used;
}
