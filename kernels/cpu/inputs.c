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

	if (rule->to_bf16)
		family->round_to_bf16(out, in, n);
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

void multiply_ruled(const struct family *family, struct gemm gemm)
{
	gemm.in_bf16 |= gemm.weights->input.to_bf16;
	(gemm.weights->input.dot_group ? family->dot_gemm : family->gemm)(&gemm);
}

/* ---- Rows that a thread keeps ---- */

/* A matrix with no rule keeps its rows as BF16, if that changes no value. */
static void keep_rows(const struct workspace *workspace, struct ruled_input *kept, const struct gemm *gemm)
{
	const struct packed *weights = gemm->weights;
	const size_t row_pitch = pitch(packed_is_bf16(weights) ? DIV_ROUND_UP(weights->inputs, 2) : weights->inputs);

	*kept = (struct ruled_input){ weights, gemm->in, kept->data, kept->rows, .is_usable = true };
	for (uint32_t i = 0; i < gemm->rows && kept->is_usable; i++) {
		kept->rows[i] = kept->data + i * row_pitch;
		if (input_rule_applies(&weights->input))
			input_apply_rule(workspace, weights, kept->rows[i], gemm->in[i]);
		else
			kept->is_usable =
				workspace->batch->family->round_to_bf16(kept->rows[i], gemm->in[i], weights->inputs);
	}
}

static bool holds_rows_for(const struct ruled_input *kept, const struct gemm *gemm)
{
	return kept->source == gemm->in && input_rules_equal(&kept->weights->input, &gemm->weights->input);
}

static const struct ruled_input *find_rows(struct workspace *workspace, const struct gemm *gemm)
{
	struct ruled_input *kept = workspace->inputs;

	if (kept->source == gemm->in && !holds_rows_for(kept, gemm))
		kept++;
	if (!holds_rows_for(kept, gemm))
		keep_rows(workspace, kept, gemm);
	return kept;
}

/* Most clients send BF16, and such rows give the same bits by the faster instruction. */
void multiply(struct workspace *workspace, struct gemm gemm)
{
	const struct family *family = workspace->batch->family;
	const struct packed *weights = gemm.weights;

	if (input_rule_applies(&weights->input)) {
		gemm.in = find_rows(workspace, &gemm)->rows;
	} else if (family->takes_bf16 && packed_is_bf16(weights) && weights->panel_width == family->panel_width) {
		const struct ruled_input *kept = find_rows(workspace, &gemm);

		gemm.in_bf16 = kept->is_usable;
		gemm.in = kept->is_usable ? kept->rows : gemm.in;
	}
	multiply_ruled(family, gemm);
}
