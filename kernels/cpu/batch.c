#include "kernels/cpu/batch.h"

/* A batch of fewer multiply-adds, about 100 us on one core, would end before other threads were awake to help. Reading
 * a weight from memory, or moving a value in or out, costs as much as several of them. */
#define TEAM_MIN_WORK 5000000
#define WORK_PER_WEIGHT 4
#define WORK_PER_VALUE 64

/* ---- Rows ---- */

static bool wants_logits(const struct segment *segment)
{
	return segment->want_logits && op_table[segment->op].routes;
}

struct batch_counts batch_count(const struct segment *segments, size_t n_segments)
{
	struct batch_counts size = { .segments = n_segments };

	for (const struct segment *segment = segments; segment < segments + n_segments; segment++) {
		size.rows += segment->rows;
		size.slots += (uint64_t)segment->rows * segment->top_k;
		size.logit_rows += wants_logits(segment) ? segment->rows : 0;
	}
	return size;
}

static void add_row(struct cpu_batch *batch, struct segment *segment, uint32_t index)
{
	const struct cpu_layer *layer = batch->layer;
	const struct row_memory *arrays = &batch->arrays;
	size_t n = batch->n_rows++;
	struct row *row = &batch->rows[n];

	*row = (struct row){ segment, &op_table[segment->op], index, batch->n_slots, .shared_weight = 1 };
	row->x = row->routed_in = row->shared_in = arrays->x + n * pitch(arrays_x_length(&layer->array_shape));
	if (segment->logits)
		row->logits = (float *)segment->logits + (size_t)index * layer->base.sizes.experts;
	batch->n_slots += segment->top_k;
	if (arrays->routed_in)
		row->routed_in = arrays->routed_in + n * pitch(layer->routed.hidden);
	if (layer->rules_once && row->op->runs_experts)
		row->ruled_in = arrays->ruled_in + n * pitch(layer->routed.hidden);
	if (!row->op->is_whole)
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

static void list_rows(struct cpu_batch *batch, struct segment *segments, size_t n_segments)
{
	size_t experts = batch->layer->base.sizes.experts;
	float *logits = batch->arrays.logits;
	uint32_t *scored = batch->scored;

	for (size_t s = 0; s < n_segments; s++) {
		struct segment *segment = &segments[s];
		size_t words = DIV_ROUND_UP(segment->rows, 32);

		segment->first_row = batch->n_rows;
		segment->first_slot = batch->n_slots;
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
	struct cpu_batch *batch = member->context;
	uint32_t blocks = DIV_ROUND_UP(batch->n_rows, batch->block_rows);
	struct workspace workspace = batch->workspaces[member->index];

	member->context = &workspace;

	if (batch->stages & STAGE_ROUTE) {
		team_stage(member, blocks, prepare_block);
		team_stage(member, 1, sort_entries);
		project_latent(member, false);
	}
	if (batch->stages & STAGE_EXPERTS) {
		team_stage(member, batch->layer->weigh_inputs ? blocks : 0, weigh_block);
		run_experts(member);
	}
	if (batch->stages & STAGE_FINISH) {
		team_stage(member, batch->n_projected ? blocks : 0, sum_latent_block);
		project_latent(member, true);
		team_stage(member, blocks, finish_block);
	}
	member->context = batch;
}

void cpu_batch_run(struct cpu_batch *batch, struct team *team)
{
	team_run(team, batch->alone, run_stages, batch);
	batch->stages = 0;
}

static struct routed_rows routed_rows_of(const struct cpu_batch *batch)
{
	const size_t stride = pitch(batch->layer->routed.hidden) * sizeof(float);

	return (struct routed_rows){
		.weights = batch->weights,
		.weight_step = 1,
		.inputs = { DTYPE_F32, (uintptr_t)batch->rows->routed_in, stride },
		.sums = { DTYPE_F32, (uintptr_t)memset(batch->slot_rows, 0, batch->n_rows * stride), stride },
	};
}

static bool is_tiny(const struct cpu_layer *layer, struct batch_counts size)
{
	double routed = (double)size.slots + WORK_PER_WEIGHT * MIN(size.slots, layer->routed.count);
	double dense = (double)size.rows + WORK_PER_WEIGHT;
	double dense_outputs = 3.0 * layer->shared.width + 2.0 * layer->latent + layer->base.sizes.experts;
	double work = 3 * routed * layer->routed.width * layer->routed.hidden +
		      (dense * dense_outputs + (double)size.rows * WORK_PER_VALUE) * layer->base.sizes.hidden;

	return work < TEAM_MIN_WORK;
}

int cpu_batch_begin(struct cpu_batch *batch, struct batch *given, const struct family *family, uint32_t threads,
		    struct arena scratch, struct error *err)
{
	const struct cpu_layer *layer = container_of(given->layer, struct cpu_layer, base);
	const struct batch_counts size = batch_count(given->segments, given->n_segments);
	const bool alone = is_tiny(layer, size);

	threads = alone ? 1 : threads;
	*batch = (struct cpu_batch){
		.family = family,
		.layer = layer,
		.rule = layer->rule,
		.segments = given->segments,
		.block_rows = MIN(DIV_ROUND_UP(size.rows, threads), BLOCK_ROWS),
		.alone = alone,
		.health_lock = PTHREAD_MUTEX_INITIALIZER,
	};
	batch->rule.select_bias = layer_array(layer, layer->select_bias);
	batch->rule.expert_scale = layer_array(layer, layer->expert_scale);
	batch->rule.token_experts = layer_array(layer, layer->token_experts);

	/* The arrays are placed afresh for each batch, so that a small one touches only the first few pages. */
	arrays_place(batch, &layer->array_shape, size, threads, &scratch);

	int r = arena_check(&scratch, "the batch's scratch memory", err);
	if (r < 0)
		return r;
	list_rows(batch, given->segments, given->n_segments);
	if (!layer->routed.width)
		given->routed = routed_rows_of(batch);
	return 0;
}
