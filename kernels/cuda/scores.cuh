/* From a row's logits to its scores. */
#pragma once

#include "kernels/cuda/device.cuh"

struct Softmax {
	float max, sum;
};

/* For a whole warp, in which each run of LANES lanes takes a row. A NaN among the logits makes the sum one. */
template <int LANES = WARP_LANES>
DEVICE Softmax softmax_of(const void *logits, enum dtype dtype, uint32_t experts)
{
	float max = -INFINITY, sum = 0.0F;

	for (uint32_t e = lane_id() % LANES; e < experts; e += LANES)
		max = fmaxf(max, load_float(logits, dtype, e));
	max = warp_reduce<LANES>(max, [](float a, float b) { return fmaxf(a, b); });
	for (uint32_t e = lane_id() % LANES; e < experts; e += LANES)
		sum += expf(load_float(logits, dtype, e) - max);
	return { max, warp_sum<LANES>(sum) };
}

struct Scorer {
	enum router_score kind;
	Softmax softmax; /* for that kind, and for a sparse mixer */
};

DEVICE float softplus(float x)
{
	return fmaxf(x, 0.0F) + log1pf(expf(-fabsf(x)));
}

DEVICE float score_of(const Scorer &scorer, float logit)
{
	if (scorer.kind == ROUTER_SIGMOID)
		return sigmoid(logit);
	if (scorer.kind == ROUTER_SQRT_SOFTPLUS)
		return sqrtf(softplus(logit));
	return expf(logit - scorer.softmax.max) / scorer.softmax.sum;
}
