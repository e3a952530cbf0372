/* The stages that work row by row. They alone touch clients' memory. */
#include <math.h>

#include "kernels/cpu/stages.h"

/* Independent sums in a dot product, enough to hide the latency of an addition. */
#define DOT_CHAINS 16

struct block {
	struct row *first, *end;
};

static struct block block_of(const struct cpu_batch *batch, uint32_t block)
{
	uint32_t first = block * batch->block_rows;

	return (struct block){ batch->rows + first, batch->rows + MIN(first + batch->block_rows, batch->n_rows) };
}

/* ---- Arithmetic ---- */

static float dot(const float *a, const float *b, size_t n)
{
	float chains[DOT_CHAINS] = { 0 }, sum = 0;
	size_t i = 0;

	for (; i + DOT_CHAINS <= n; i += DOT_CHAINS)
		for (size_t c = 0; c < DOT_CHAINS; c++)
			chains[c] += a[i + c] * b[i + c];
	for (; i < n; i++)
		sum += a[i] * b[i];
	for (size_t c = 0; c < DOT_CHAINS; c++)
		sum += chains[c];
	return sum;
}

/* Does nothing without a norm. `out` may be `in`. */
static void normalize(const struct cpu_layer *layer, image_offset weights, float *out, const float *in)
{
	const float *norm = layer_array(layer, weights);
	size_t n = layer->base.sizes.expert_hidden; /* A layer with a latent space has its only norm there. */

	if (!norm)
		return;

	float inverse = 1 / sqrtf(dot(in, in, n) / (float)n + layer->norm_epsilon);

	for (size_t i = 0; i < n; i++)
		out[i] = in[i] * inverse * norm[i];
}

static void scale_row(const struct cpu_batch *batch, float *out, const float *in, float factor, uint32_t length)
{
	batch->family->combine(out, &in, &factor, 1, length);
}

/* ---- Views ---- */

static void *view_row(const struct view *view, const struct row *row)
{
	return (void *)(uintptr_t)(view->address + row->index * view->stride);
}

static int64_t read_integer(const struct view *view, const struct row *row, uint32_t col)
{
	const volatile void *data = view_row(view, row);

	return view->dtype == DTYPE_I64 ? ((const volatile int64_t *)data)[col] : ((const volatile int32_t *)data)[col];
}

static void read_floats(const struct view *view, const struct row *row, float *values, size_t n)
{
	dtype_to_f32(values, view_row(view, row), view->dtype, n);
	if (view->dtype == DTYPE_F8_E4M3)
		for (size_t i = 0; i < n; i++)
			values[i] *= view->scale;
}

/* May change the values. */
static void write_floats(const struct view *view, const struct row *row, float *values, size_t n)
{
	if (view->dtype == DTYPE_F8_E4M3)
		for (size_t i = 0; i < n; i++)
			values[i] /= view->scale;
	dtype_from_f32(view_row(view, row), view->dtype, values, n);
}

/* Of x and of y. */
static uint32_t row_length(const struct cpu_layer *layer, const struct row *row)
{
	return op_columns(row->segment->op, TENSOR_X, 0, &layer->base.sizes);
}

/* ---- The router's health ---- */

static size_t health_offset(const struct cpu_batch *batch, const struct segment *segment)
{
	return (size_t)(segment - batch->segments) * batch->layer->base.sizes.experts;
}

static void add_health(struct cpu_batch *batch, const struct row *row, const float *scores, struct score_totals totals)
{
	struct segment *segment = row->segment;
	double *sums = batch->probability_sums + health_offset(batch, segment), share = 1 / totals.scores;
	size_t experts = batch->layer->base.sizes.experts;

	if (!isfinite(totals.logsumexp) || !(totals.scores > 0))
		return;

	pthread_mutex_lock(&batch->health_lock);
	if (segment->health.rows++ == 0)
		memset(sums, 0, experts * sizeof *sums);
	((uint32_t *)segment->health.scored)[row->index / 32] |= 1u << row->index % 32;
	segment->health.squared_logsumexp += totals.logsumexp * totals.logsumexp;
	for (size_t e = 0; e < experts; e++)
		sums[e] += scores[e] * share;
	pthread_mutex_unlock(&batch->health_lock);
}

static void finish_health(const struct cpu_batch *batch, const struct segment *segment)
{
	size_t first = health_offset(batch, segment), end = first + batch->layer->base.sizes.experts;

	for (size_t i = first; i < end && segment->health.rows; i++)
		batch->probabilities[i] = (float)batch->probability_sums[i];
}

/* Leaves the scores on the workspace. */
static void score_row(const struct workspace *workspace, const struct row *row, const float *logits)
{
	const struct cpu_layer *layer = workspace->batch->layer;
	struct score_totals totals =
		route_score(layer->rule.score, layer->base.sizes.experts, logits, workspace->route.scores);

	add_health(workspace->batch, row, workspace->route.scores, totals);
}

/* ---- Prepare ---- */

static void read_routing(const struct workspace *workspace, const struct row *row)
{
	const struct cpu_batch *batch = workspace->batch;
	const struct segment *segment = row->segment;

	for (uint32_t k = 0; k < segment->top_k; k++) {
		int64_t id = read_integer(&segment->ids, row, k);

		batch->ids[row->first_slot + k] = (int32_t)MIN(MAX(id, INT32_MIN), INT32_MAX);
		batch->weights[row->first_slot + k] = 1;
	}
	if (segment->weights.dtype != DTYPE_NONE)
		read_floats(&segment->weights, row, batch->weights + row->first_slot, segment->top_k);
	if (segment->given_logits.dtype != DTYPE_NONE) {
		read_floats(&segment->given_logits, row, workspace->logits, batch->layer->base.sizes.experts);
		score_row(workspace, row, workspace->logits);
	}
}

static void route_rows(const struct workspace *workspace, struct row *const *rows, uint32_t n)
{
	const struct cpu_batch *batch = workspace->batch;
	const struct cpu_layer *layer = batch->layer;
	const struct router *rule = &batch->rule;
	uint32_t experts = layer->base.sizes.experts;
	float *in[BLOCK_ROWS], *logits[BLOCK_ROWS];

	for (uint32_t i = 0; i < n; i++) {
		in[i] = layer->router_norm ? workspace->normed + i * pitch(layer->base.sizes.hidden) : rows[i]->x;
		normalize(layer, layer->router_norm, in[i], rows[i]->x);
		logits[i] = workspace->logits + i * pitch(experts);
	}
	batch->family->gemm(&(struct gemm){ layer_array(layer, layer->router), 0, experts, n, in, logits });

	for (uint32_t i = 0; i < n; i++) {
		const struct row *row = rows[i];
		int64_t token = rule->vocabulary ? read_integer(&row->segment->token_ids, row, 0) : 0;

		score_row(workspace, row, logits[i]);
		route_row(rule, experts, logits[i], token, &workspace->route, batch->ids + row->first_slot,
			  batch->weights + row->first_slot);
		if (row->logits)
			memcpy(row->logits, logits[i], experts * sizeof(float));
	}
}

static void prepare_inputs(const struct cpu_layer *layer, struct row *row)
{
	normalize(layer, layer->routed.pre_norm, row->routed_in, row->x);
	normalize(layer, layer->shared.pre_norm, row->shared_in, row->x);
	if (layer->shared_gate)
		row->shared_weight =
			sigmoid(dot(layer_array(layer, layer->shared_gate), row->x, layer->base.sizes.hidden));
}

void prepare_block(const struct member *member, uint32_t block)
{
	const struct workspace *workspace = member->context;
	const struct cpu_layer *layer = workspace->batch->layer;
	struct block rows = block_of(workspace->batch, block);
	struct row *unrouted[BLOCK_ROWS];
	uint32_t n_unrouted = 0;

	for (struct row *row = rows.first; row < rows.end; row++) {
		read_floats(&row->segment->x, row, row->op->routes ? row->x : row->routed_in, row_length(layer, row));
		if (row->op->is_whole)
			prepare_inputs(layer, row);
		if (row->ruled_in)
			input_apply_rule(workspace, layer_array(layer, layer->routed.matrices[ROLE_UP]), row->ruled_in,
					 row->routed_in);
		if (row->op->routes)
			unrouted[n_unrouted++] = row;
		else
			read_routing(workspace, row);
	}
	if (n_unrouted)
		route_rows(workspace, unrouted, n_unrouted);
}

void weigh_block(const struct member *member, uint32_t block)
{
	const struct cpu_batch *batch = batch_of(member);
	struct block rows = block_of(batch, block);

	for (const struct row *row = rows.first; row < rows.end; row++)
		for (uint32_t slot = row->first_slot; slot < row->first_slot + row->segment->top_k; slot++)
			if (slot_is_live(batch, row, slot))
				scale_row(batch, slot_row(batch, slot), row->routed_in, batch->weights[slot],
					  batch->layer->routed.hidden);
}

/* ---- Finish ---- */

static void sum_slots(const struct cpu_batch *batch, const struct row *row, float *sum)
{
	const struct cpu_layer *layer = batch->layer;
	const float *terms[LAYER_MAX_TOP_K + 1];
	float weights[LAYER_MAX_TOP_K + 1];
	uint32_t n = 0;

	for (uint32_t slot = row->first_slot; slot < row->first_slot + row->segment->top_k; slot++) {
		if (slot_is_live(batch, row, slot)) {
			terms[n] = slot_row(batch, slot);
			weights[n++] = layer->weigh_inputs ? 1 : batch->weights[slot];
		} else if (slot_is_identity(batch, slot)) {
			terms[n] = row->routed_in;
			weights[n++] = batch->weights[slot];
		}
	}
	if (!layer->routed.width) {
		terms[n] = slot_row(batch, row - batch->rows);
		weights[n++] = 1;
	}
	batch->family->combine(sum, terms, weights, n, layer->routed.hidden);
}

void sum_latent_block(const struct member *member, uint32_t block)
{
	const struct cpu_batch *batch = batch_of(member);
	struct block rows = block_of(batch, block);

	for (const struct row *row = rows.first; row < rows.end; row++) {
		if (row->op->is_whole) {
			sum_slots(batch, row, row->routed_in);
			normalize(batch->layer, batch->layer->routed.post_norm, row->routed_in, row->routed_in);
		}
	}
}

/* From the routed experts' sum in row->x to the layer's output there. */
static void add_shared(const struct cpu_batch *batch, const struct row *row)
{
	const struct cpu_layer *layer = batch->layer;
	const float *terms[] = { row->x, row->shared_out };
	float weights[] = { 1, row->shared_weight };

	if (!layer->latent)
		normalize(layer, layer->routed.post_norm, row->x, row->x);
	if (layer->shared.post_norm) {
		scale_row(batch, row->shared_out, row->shared_out, row->shared_weight, layer->base.sizes.hidden);
		normalize(layer, layer->shared.post_norm, row->shared_out, row->shared_out);
		weights[1] = 1;
	}
	batch->family->combine(row->x, terms, weights, 1 + layer->shared.count, layer->base.sizes.hidden);
}

static void write_output(const struct cpu_batch *batch, const struct row *row)
{
	const struct cpu_layer *layer = batch->layer;

	if (!row->op->is_whole || !layer->latent)
		sum_slots(batch, row, row->x);
	if (row->op->is_whole)
		add_shared(batch, row);
	write_floats(&row->segment->y, row, row->x, row_length(layer, row));
}

static void write_routing(const struct cpu_batch *batch, const struct row *row)
{
	const struct segment *segment = row->segment;
	const int32_t *ids = batch->ids + row->first_slot;
	void *out = view_row(&segment->ids, row);

	if (segment->ids.dtype == DTYPE_I32)
		memcpy(out, ids, segment->top_k * sizeof *ids);
	else if (segment->ids.dtype == DTYPE_I64)
		for (uint32_t k = 0; k < segment->top_k; k++)
			((int64_t *)out)[k] = ids[k];
	if (segment->weights.dtype != DTYPE_NONE)
		write_floats(&segment->weights, row, batch->weights + row->first_slot, segment->top_k);
}

void finish_block(const struct member *member, uint32_t block)
{
	const struct cpu_batch *batch = batch_of(member);
	struct block rows = block_of(batch, block);

	for (const struct row *row = rows.first; row < rows.end; row++) {
		if (row->op->routes)
			write_routing(batch, row);
		if (row->op->runs_experts)
			write_output(batch, row);
		if (row->index == 0)
			finish_health(batch, row->segment);
	}
}
