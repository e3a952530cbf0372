/* What a row goes through before it meets a matrix. */
#include "kernels/cpu/stages.h"

void input_apply_rule(const struct workspace *workspace, const struct packed *weights, float *out, const float *in)
{
	const struct family *family = workspace->batch->family;
	const struct input_rule *rule = &weights->input;
	const float *scale = packed_array(weights, rule->scale);
	const uint32_t *order = packed_array(weights, rule->order);
	const size_t n = weights->inputs;
	float *ordered = weights->input.dot_group ? workspace->spare + pitch(n) : out,
	      *unordered = order ? workspace->spare : ordered;

	if (scale) {
		for (size_t i = 0; i < n; i++)
			unordered[i] = in[i] * scale[i];
		in = unordered;
	}
	if (rule->rounding.kind != ROUNDING_NONE && !weights->input.dot_group) {
		family->round(&rule->rounding, unordered, in, n);
		in = unordered;
	}
	if (order) {
		for (size_t i = 0; i < n; i++)
			ordered[i] = in[order[i]];
		in = ordered;
	}
	if (weights->input.dot_group)
		family->round_to_bytes(weights, out, in);
}

void multiply_ruled(const struct family *family, const struct gemm *gemm)
{
	(gemm->weights->input.dot_group ? family->dot_gemm : family->gemm)(gemm);
}

static bool takes_bf16(const struct family *family, const struct packed *weights)
{
	return family->takes_bf16 && weights->coding == CODING_FLOAT && weights->dtype == DTYPE_BF16 &&
	       weights->panel_width == family->panel_width;
}

/* Rows that are BF16 already, as those of most clients are, give the same bits by the faster instruction. */
static void keep_rows(const struct workspace *workspace, struct ruled_input *kept, const struct gemm *gemm)
{
	const struct cpu_batch *batch = workspace->batch;
	const struct packed *weights = gemm->weights;

	*kept = (struct ruled_input){ weights, gemm->in, kept->data, kept->rows, true };
	for (uint32_t i = 0; i < gemm->rows && kept->is_usable; i++) {
		kept->rows[i] =
			kept->data + i * pitch(gemm->in_bf16 ? DIV_ROUND_UP(weights->inputs, 2) : weights->inputs);
		if (!gemm->in_bf16)
			input_apply_rule(workspace, weights, kept->rows[i], gemm->in[i]);
		else if (!batch->family->round_to_bf16(kept->rows[i], gemm->in[i], weights->inputs))
			kept->is_usable = batch->layer->allow_bf16_inputs;
	}
}

static bool holds_rows_for(const struct ruled_input *kept, const struct gemm *gemm)
{
	return kept->source == gemm->in && input_rules_equal(&kept->weights->input, &gemm->weights->input);
}

static const struct ruled_input *rule_rows(struct workspace *workspace, const struct gemm *gemm)
{
	struct ruled_input *kept = workspace->inputs;

	if (kept->source == gemm->in && !holds_rows_for(kept, gemm))
		kept++;
	if (!holds_rows_for(kept, gemm))
		keep_rows(workspace, kept, gemm);
	return kept;
}

void multiply(struct workspace *workspace, struct gemm gemm)
{
	const struct family *family = workspace->batch->family;

	gemm.in_bf16 = takes_bf16(family, gemm.weights);
	if (gemm.in_bf16 || input_rule_applies(&gemm.weights->input)) {
		const struct ruled_input *kept = rule_rows(workspace, &gemm);

		if (kept->is_usable)
			gemm.in = kept->rows;
		else
			gemm.in_bf16 = false;
	}
	multiply_ruled(family, &gemm);
}
