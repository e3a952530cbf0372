#include "kernels/cpu/batch.h"

#include "kernels/cpu/stages.h"

/* A batch of fewer multiply-adds, about 100 us on one core, would end before other threads were awake to help. Reading
 * a weight from memory, or moving a value in or out, costs as much as several of them. */
#define TEAM_MIN_WORK 5000000
#define WORK_PER_WEIGHT 4
#define WORK_PER_VALUE 64

/* ---- Scratch memory ---- */

/* The arrays that list_rows() deals out. Those that the layer does not need are NULL. */
struct row_arrays {
	float *x, *routed_in, *shared_in, *shared_out, *logits;
};

static float *take_rows(struct arena *arena, uint64_t rows, uint32_t length)
{
	return rows ? arena_take(arena, rows, pitch(length) * sizeof(float)) : NULL;
}

static uint32_t x_length(const struct cpu_layer *layer)
{
	return MAX(layer->sizes.hidden, layer->latent);
}

/* No job or block has more than `most_rows`. */
static void place_desk(struct desk *desk, const struct cpu_layer *layer, uint64_t most_rows, struct arena *arena)
{
	uint64_t block_rows = MIN(most_rows, BLOCK_ROWS), job_rows = MIN(most_rows, GEMM_MAX_ROWS);
	uint32_t experts = layer->routed.count, width = MAX(layer->routed.width, layer->shared.width);
	uint32_t longest = MAX(x_length(layer), width);

	desk->route.scores = arena_take(arena, experts, sizeof(float));
	desk->route.ranks = arena_take(arena, experts, sizeof(float));
	desk->route.groups = arena_take(arena, experts, sizeof(struct candidate));
	desk->logits = take_rows(arena, block_rows, experts);
	desk->normed = take_rows(arena, layer->rule.pre_norm ? block_rows : 0, layer->sizes.hidden);
	desk->spare = take_rows(arena, 2, longest);
	desk->gates = take_rows(arena, job_rows, width);
	desk->gate_input.data = take_rows(arena, job_rows, x_length(layer));
	desk->other_input.data = take_rows(arena, job_rows, longest);
}

static struct row_arrays place_rows(struct batch *batch, struct batch_size size, struct arena *arena)
{
	const struct cpu_layer *layer = batch->layer;
	uint64_t projected = layer->latent ? size.rows : 0;
	struct row_arrays arrays;

	batch->rows = arena_take(arena, size.rows, sizeof *batch->rows);
	batch->projected_x = arena_take(arena, projected, sizeof(float *));
	batch->projected_latent = arena_take(arena, projected, sizeof(float *));
	arrays.x = take_rows(arena, size.rows, x_length(layer));
	arrays.routed_in = take_rows(arena, layer->routed.pre_norm ? size.rows : projected, layer->routed.hidden);
	arrays.shared_in = take_rows(arena, layer->shared.pre_norm ? size.rows : 0, layer->shared.hidden);
	arrays.shared_out = take_rows(arena, size.rows * layer->shared.count, layer->shared.hidden);
	arrays.logits = arena_take(arena, size.logit_rows, layer->routed.count * sizeof(float));
	return arrays;
}

static void place_entries(struct batch *batch, struct batch_size size, struct arena *arena)
{
	const struct cpu_layer *layer = batch->layer;
	uint64_t shared_rows = size.rows * layer->shared.count, visits = layer->is_trunk ? 0 : size.slots;
	uint64_t entries = visits + shared_rows;
	uint64_t jobs = MIN(layer->routed.count, size.slots) + layer->shared.count + entries / GEMM_MAX_ROWS;

	batch->cursors = arena_take(arena, layer->routed.count, sizeof *batch->cursors);
	batch->jobs = arena_take(arena, jobs, sizeof *batch->jobs);
	batch->ids = arena_take(arena, size.slots, sizeof *batch->ids);
	batch->weights = arena_take(arena, size.slots, sizeof *batch->weights);
	batch->inputs = arena_take(arena, entries, sizeof(float *));
	batch->middles = arena_take(arena, entries, sizeof(float *));
	batch->outputs = arena_take(arena, entries, sizeof(float *));
	batch->updates = arena_take(arena, entries, sizeof(struct packed_updates *));
	batch->slot_rows = take_rows(arena, layer->is_trunk ? size.rows : visits, layer->routed.hidden);
	batch->routed_middles = take_rows(arena, visits, layer->routed.width);
	batch->shared_middles = take_rows(arena, shared_rows, layer->shared.width);
	batch->low_ranks = arena_take(arena, entries, sizeof(float) * N_ROLES * ADAPTER_MAX_RANK);
}

/* Placed afresh for each batch, so that a small one touches only the first few pages. */
static struct row_arrays place_batch(struct batch *batch, struct batch_size size, uint32_t threads, struct arena *arena)
{
	uint32_t experts = batch->layer->routed.count;
	struct arena desk = { 0 };

	place_desk(&(struct desk){ 0 }, batch->layer, MAX(size.rows, size.slots), &desk);
	batch->desk_size = ROUND_UP(desk.used, CACHE_LINE);
	batch->desks = arena_take(arena, threads, batch->desk_size);
	batch->probability_sums = arena_take(arena, size.segments, experts * sizeof(double));
	batch->probabilities = arena_take(arena, size.segments, experts * sizeof(float));
	batch->scored = arena_take(arena, size.rows / 32 + size.segments, sizeof *batch->scored);

	struct row_arrays arrays = place_rows(batch, size, arena);

	place_entries(batch, size, arena);
	return arrays;
}

uint64_t batch_scratch_size(const struct cpu_layer *layer, struct batch_size size, uint32_t threads)
{
	struct arena arena = { 0 };

	place_batch(&(struct batch){ .layer = layer }, size, threads, &arena);
	return arena.used;
}

/* ---- Rows ---- */

static bool wants_logits(const struct segment *segment)
{
	return segment->want_logits && segment->op != OP_EXPERTS;
}

struct batch_size batch_measure(const struct segment *segments, size_t n_segments)
{
	struct batch_size size = { .segments = n_segments };

	for (const struct segment *segment = segments; segment < segments + n_segments; segment++) {
		size.rows += segment->rows;
		size.slots += (uint64_t)segment->rows * segment->top_k;
		size.logit_rows += wants_logits(segment) ? segment->rows : 0;
	}
	return size;
}

static void add_row(struct batch *batch, const struct row_arrays *arrays, struct segment *segment, uint32_t index)
{
	const struct cpu_layer *layer = batch->layer;
	size_t n = batch->n_rows++;
	struct row *row = &batch->rows[n];

	*row = (struct row){ segment, index, batch->n_slots, .shared_weight = 1 };
	row->x = row->routed_in = row->shared_in = arrays->x + n * pitch(x_length(layer));
	if (segment->logits)
		row->logits = (float *)segment->logits + (size_t)index * layer->routed.count;
	batch->n_slots += segment->top_k;
	if (arrays->routed_in)
		row->routed_in = arrays->routed_in + n * pitch(layer->routed.hidden);
	if (segment->op != OP_LAYER)
		return;

	if (arrays->shared_in)
		row->shared_in = arrays->shared_in + n * pitch(layer->shared.hidden);
	if (arrays->shared_out)
		row->shared_out = arrays->shared_out + n * pitch(layer->shared.hidden);
	if (layer->latent) {
		batch->projected_x[batch->n_projected] = row->x;
		batch->projected_latent[batch->n_projected++] = row->routed_in;
	}
}

static void list_rows(struct batch *batch, const struct row_arrays *arrays, struct segment *segments, size_t n_segments)
{
	size_t experts = batch->layer->routed.count;
	float *logits = arrays->logits;
	uint32_t *scored = batch->scored;

	for (size_t s = 0; s < n_segments; s++) {
		struct segment *segment = &segments[s];
		size_t words = DIV_ROUND_UP(segment->rows, 32);

		segment->used_ids = batch->ids + batch->n_slots;
		segment->health = (struct router_health){
			.scored = memset(scored, 0, words * sizeof *scored),
			.probability = batch->probabilities + s * experts,
		};
		scored += words;
		segment->logits = wants_logits(segment) ? logits : NULL;
		logits += segment->logits ? segment->rows * experts : 0;
		for (uint32_t i = 0; i < segment->rows; i++)
			add_row(batch, arrays, segment, i);
	}
}

/* ---- The whole ---- */

static void run_stages(struct member *member)
{
	struct batch *batch = member->context;
	uint32_t blocks = DIV_ROUND_UP(batch->n_rows, batch->block_rows);
	struct desk desk = { batch };

	place_desk(&desk, batch->layer, MAX(batch->n_rows, batch->n_slots),
		   &(struct arena){ .base = batch->desks + member->index * batch->desk_size });
	member->context = &desk;

	if (!batch->exchanged) {
		team_stage(member, blocks, prepare_block);
		sort_entries(member);
		project_latent(member, false);
		team_stage(member, batch->layer->weigh_inputs ? blocks : 0, weigh_block);
		run_experts(member);
	}
	if (batch->exchanged || !batch->layer->is_trunk) {
		team_stage(member, batch->n_projected ? blocks : 0, sum_latent_block);
		project_latent(member, true);
		team_stage(member, blocks, finish_block);
	}
	member->context = batch;
}

static int run_exchange(struct batch *batch, size_t n_segments, struct exchange *exchange, struct error *err)
{
	const size_t stride = pitch(batch->layer->routed.hidden) * sizeof(float);
	const struct segment *segments[BATCH_MAX_SEGMENTS];
	const struct routed_batch routed = {
		segments,
		n_segments,
		batch->weights,
		1,
		{ DTYPE_F32, (uintptr_t)batch->rows->routed_in, stride },
		{ DTYPE_F32, (uintptr_t)memset(batch->slot_rows, 0, batch->n_rows * stride), stride },
	};

	for (size_t i = 0; i < n_segments; i++)
		segments[i] = &batch->segments[i];
	batch->exchanged = true;
	return exchange->run(exchange, &routed, err);
}

static bool is_tiny(const struct cpu_layer *layer, struct batch_size size)
{
	double routed = (double)size.slots + WORK_PER_WEIGHT * MIN(size.slots, layer->routed.count);
	double dense = (double)size.rows + WORK_PER_WEIGHT;
	double dense_outputs = 3.0 * layer->shared.width + 2.0 * layer->latent + layer->routed.count;
	double work = 3 * routed * layer->routed.width * layer->routed.hidden +
		      (dense * dense_outputs + (double)size.rows * WORK_PER_VALUE) * layer->sizes.hidden;

	return work < TEAM_MIN_WORK;
}

int batch_run(const struct cpu_layer *layer, struct segment *segments, size_t n_segments, struct team *team,
	      void *scratch, struct exchange *exchange, struct error *err)
{
	struct batch_size size = batch_measure(segments, n_segments);
	bool alone = is_tiny(layer, size);
	uint32_t threads = alone ? 1 : team_size(team);
	struct batch batch = {
		.layer = layer,
		.segments = segments,
		.block_rows = MIN(DIV_ROUND_UP(size.rows, threads), BLOCK_ROWS),
		.health_lock = PTHREAD_MUTEX_INITIALIZER,
	};
	struct row_arrays arrays = place_batch(&batch, size, threads, &(struct arena){ .base = scratch });

	list_rows(&batch, &arrays, segments, n_segments);
	team_run(team, alone, run_stages, &batch);
	if (!layer->is_trunk)
		return 0;

	int r = run_exchange(&batch, n_segments, exchange, err);
	if (r == 0)
		team_run(team, alone, run_stages, &batch);
	return r;
}
