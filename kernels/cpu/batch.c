#include "kernels/cpu/batch.h"

#include "kernels/cpu/stages.h"

/* A batch of fewer multiply-adds, about 100 us on one core, would end before other threads were awake to help. Reading
 * a weight from memory, or moving a value in or out, costs as much as several of them. */
#define TEAM_MIN_WORK 5000000
#define WORK_PER_WEIGHT 4
#define WORK_PER_VALUE 64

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

static void add_row(struct batch *batch, struct segment *segment, uint32_t index)
{
	const struct cpu_layer *layer = batch->layer;
	const struct row_arrays *arrays = &batch->arrays;
	size_t n = batch->n_rows++;
	struct row *row = &batch->rows[n];

	*row = (struct row){ segment, index, batch->n_slots, .shared_weight = 1 };
	row->x = row->routed_in = row->shared_in = arrays->x + n * pitch(scratch_x_length(&layer->scratch_shape));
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

static void list_rows(struct batch *batch, struct segment *segments, size_t n_segments)
{
	size_t experts = batch->layer->routed.count;
	float *logits = batch->arrays.logits;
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
			add_row(batch, segment, i);
	}
}

/* ---- The whole ---- */

static void run_stages(struct member *member)
{
	struct batch *batch = member->context;
	uint32_t blocks = DIV_ROUND_UP(batch->n_rows, batch->block_rows);
	struct desk desk = batch->desks[member->index];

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
	      struct arena scratch, struct exchange *exchange, struct error *err)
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

	/* The arrays are placed afresh for each batch, so that a small one touches only the first few pages. */
	scratch_place(&batch, &layer->scratch_shape, size, threads, &scratch);

	int r = arena_check(&scratch, "the batch's scratch memory", err);
	if (r < 0)
		return r;
	list_rows(&batch, segments, n_segments);
	team_run(team, alone, run_stages, &batch);
	if (!layer->is_trunk)
		return 0;

	r = run_exchange(&batch, n_segments, exchange, err);
	if (r == 0)
		team_run(team, alone, run_stages, &batch);
	return r;
}
