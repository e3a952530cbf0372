#include "kernels/cpu/scratch.h"

#include "kernels/cpu/stages.h"

struct scratch_shape scratch_shape_of(const struct layer_desc *desc)
{
	return (struct scratch_shape){
		.sizes = layer_sizes(desc),
		.latent = desc->latent,
		.is_trunk = desc->is_trunk,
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
static void place_desk(struct desk *desk, const struct scratch_shape *shape, uint64_t most_rows, struct arena *arena)
{
	const struct layer_sizes *sizes = &shape->sizes;
	const uint64_t block_rows = MIN(most_rows, BLOCK_ROWS), job_rows = MIN(most_rows, GEMM_MAX_ROWS);
	const uint32_t width = MAX(sizes->width, sizes->shared_width), longest = MAX(scratch_x_length(shape), width);

	desk->route.scores = arena_take(arena, sizes->experts, sizeof(float));
	desk->route.ranks = arena_take(arena, sizes->experts, sizeof(float));
	desk->route.groups = arena_take(arena, sizes->experts, sizeof(struct candidate));
	desk->logits = take_rows(arena, block_rows, sizes->experts);
	desk->normed = take_rows(arena, shape->router_norm ? block_rows : 0, sizes->hidden);
	desk->spare = take_rows(arena, 2, longest);
	desk->gates = take_rows(arena, job_rows, width);
	desk->gate_input = take_ruled_input(arena, job_rows, scratch_x_length(shape));
	desk->other_input = take_ruled_input(arena, job_rows, longest);
}

static void place_desks(struct batch *batch, const struct scratch_shape *shape, struct batch_size size,
			uint32_t threads, struct arena *arena)
{
	batch->desks = arena_take(arena, threads, sizeof *batch->desks);
	for (uint32_t i = 0; i < threads; i++) {
		struct desk desk = { batch };

		place_desk(&desk, shape, MAX(size.rows, size.slots), arena);
		if (batch->desks)
			batch->desks[i] = desk;
	}
}

static void place_health(struct batch *batch, uint32_t experts, struct batch_size size, struct arena *arena)
{
	batch->probability_sums = arena_take(arena, size.segments, experts * sizeof(double));
	batch->probabilities = arena_take(arena, size.segments, experts * sizeof(float));
	batch->scored = arena_take(arena, size.rows / 32 + size.segments, sizeof *batch->scored);
}

static void place_rows(struct batch *batch, const struct scratch_shape *shape, struct batch_size size,
		       struct arena *arena)
{
	const struct layer_sizes *sizes = &shape->sizes;
	const uint64_t projected = shape->latent ? size.rows : 0;
	struct row_arrays *arrays = &batch->arrays;

	batch->rows = arena_take(arena, size.rows, sizeof *batch->rows);
	batch->projected_x = arena_take(arena, projected, sizeof(float *));
	batch->projected_latent = arena_take(arena, projected, sizeof(float *));
	arrays->x = take_rows(arena, size.rows, scratch_x_length(shape));
	arrays->routed_in = take_rows(arena, shape->routed_norm ? size.rows : projected, sizes->expert_hidden);
	arrays->shared_in = take_rows(arena, shape->shared_norm ? size.rows : 0, sizes->hidden);
	arrays->shared_out = take_rows(arena, sizes->shared_width ? size.rows : 0, sizes->hidden);
	arrays->logits = arena_take(arena, size.logit_rows, sizes->experts * sizeof(float));
}

static void place_entries(struct batch *batch, const struct scratch_shape *shape, struct batch_size size,
			  struct arena *arena)
{
	const struct layer_sizes *sizes = &shape->sizes;
	const uint64_t shared_rows = sizes->shared_width ? size.rows : 0, visits = shape->is_trunk ? 0 : size.slots;
	const uint64_t entries = visits + shared_rows;
	/* An expert's first job costs one entry, and each further job GEMM_MAX_ROWS of them. */
	const uint64_t jobs = MIN(sizes->experts, visits) + (shared_rows > 0) + entries / GEMM_MAX_ROWS;

	batch->cursors = arena_take(arena, sizes->experts, sizeof *batch->cursors);
	batch->jobs = arena_take(arena, jobs, sizeof *batch->jobs);
	batch->ids = arena_take(arena, size.slots, sizeof *batch->ids);
	batch->weights = arena_take(arena, size.slots, sizeof *batch->weights);
	batch->inputs = arena_take(arena, entries, sizeof(float *));
	batch->middles = arena_take(arena, entries, sizeof(float *));
	batch->outputs = arena_take(arena, entries, sizeof(float *));
	batch->updates = arena_take(arena, entries, sizeof(struct packed_updates *));
	batch->slot_rows = take_rows(arena, shape->is_trunk ? size.rows : visits, sizes->expert_hidden);
	batch->routed_middles = take_rows(arena, visits, sizes->width);
	batch->shared_middles = take_rows(arena, shared_rows, sizes->shared_width);
	batch->low_ranks = arena_take(arena, entries, sizeof(float) * N_ROLES * ADAPTER_MAX_RANK);
}

void scratch_place(struct batch *batch, const struct scratch_shape *shape, struct batch_size size, uint32_t threads,
		   struct arena *arena)
{
	place_desks(batch, shape, size, threads, arena);
	place_health(batch, shape->sizes.experts, size, arena);
	place_rows(batch, shape, size, arena);
	place_entries(batch, shape, size, arena);
}

uint64_t scratch_size(const struct scratch_shape *shape, struct batch_size size, uint32_t threads)
{
	struct arena measure = { 0 };

	scratch_place(&(struct batch){ 0 }, shape, size, threads, &measure);
	return measure.used;
}
