/* The kernels that work along one row. */
#pragma once

#include "kernels/cpu/simd/vector.h"

/* ---- Activations ---- */

/* x * sigmoid(z) */
static inline vec sigmoid_weighted(vec x, vec z)
{
	return x / (1 + vec_exp(-z));
}

static inline vec gelu_tanh(vec x)
{
	const float twice_root_2_over_pi = (float)(M_SQRT2 * M_2_SQRTPI);

	return sigmoid_weighted(x, twice_root_2_over_pi * x * (1 + 0.044715f * x * x));
}

/* The normal distribution's tail is from Abramowitz and Stegun 26.2.17, and good to 7.5e-8. */
static inline vec gelu(vec x)
{
	static const float series[] = { 1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f, 0 };
	vec density = vec_exp(-0.5f * x * x) * (float)(M_2_SQRTPI * M_SQRT1_2 / 2);
	vec tail = density * vec_polynomial(1 / (1 + 0.2316419f * vec_abs(x)), series, ARRAY_SIZE(series));

	return x * vec_select(x < 0, tail, 1 - tail);
}

/* The series serves near 0, where the quotient would lose its leading digits. */
static inline vec soft_clamp(vec x, float limit)
{
	static const float series[] = { 62.0f / 2835, -17.0f / 315, 2.0f / 15, -1.0f / 3, 1 };
	const vec y = x / limit;

	return vec_select(vec_abs(y) < 0.25f, x * vec_polynomial(y * y, series, ARRAY_SIZE(series)),
			  limit * (2 / (1 + vec_exp(-2 * y)) - 1));
}

static inline vec activate_gated(const struct activation *activation, vec gate, vec up)
{
	const float limit = activation->limit;

	switch (activation->kind) {
	case ACTIVATION_SWIGLU:
		gate = vec_at_most(gate, limit);
		return sigmoid_weighted(gate, gate * activation->alpha) *
		       (vec_clamp(up, -limit, limit) + activation->beta);
	case ACTIVATION_SWIGLU_STEP:
		return vec_at_most(sigmoid_weighted(gate, gate), limit) * vec_clamp(up, -limit, limit);
	case ACTIVATION_SITU:
		return sigmoid_weighted(soft_clamp(gate, activation->alpha), gate) * soft_clamp(up, limit);
	case ACTIVATION_GEGLU:
		return gelu(gate) * up;
	default:
		return gelu_tanh(gate) * up;
	}
}

static inline vec activate_ungated(enum activation_kind kind, vec up)
{
	switch (kind) {
	case ACTIVATION_GELU:
		return gelu(up);
	case ACTIVATION_GELU_TANH:
		return gelu_tanh(up);
	case ACTIVATION_SILU:
		return sigmoid_weighted(up, up);
	case ACTIVATION_RELU:
		return vec_at_least(up, 0);
	case ACTIVATION_RELU_SQUARED:
		return vec_at_least(up, 0) * vec_at_least(up, 0);
	default:
		return up;
	}
}

static void activate(const struct activation *activation, const float *gate, float *up, uint32_t length)
{
	for (size_t i = 0; i < length; i += LANES) {
		vec *value = (vec *)(up + i);

		if (activation_is_gated(activation->kind))
			*value = activate_gated(activation, *(const vec *)(gate + i), *value);
		else
			*value = activate_ungated(activation->kind, *value);
	}
}

/* ---- Rounding ---- */

struct minifloat {
	float least_normal, most;
	int fraction_bits;
};

#define E4M3 ((struct minifloat){ 0x1p-6f, E4M3_MAX, 3 })
#define E2M1 ((struct minifloat){ 1, E2M1_MAX, 1 })

/* Adding a float whose last place is the format's makes the processor do the rounding. A NaN stays a NaN. */
TEMPLATE vec round_to(struct minifloat format, vec x)
{
	vec magnitude = vec_at_most(vec_abs(x), format.most);
	vec power = vec_at_least((vec)((uvec)magnitude & 0x7f800000), format.least_normal);
	vec rounder = power * (float)(1 << (23 - format.fraction_bits));

	return (vec)((uvec)(magnitude + rounder - rounder) | ((uvec)x & SIGN_BIT));
}

/* Magnitudes are in the order of their bits, and a NaN is above them all. */
static inline float group_amax(const float *values, size_t n)
{
	int32_t amax = (int32_t)f32_bits(ROUNDING_MIN_AMAX);

	for (size_t i = 0; i < n; i++)
		amax = MAX(amax, (int32_t)(f32_bits(values[i]) & ~SIGN_BIT));
	return f32_from_bits(amax);
}

static inline float dynamic_scale(const struct rounding *rounding, float amax)
{
	const uint32_t fraction = 0x7fffff;
	const float scale = amax / E4M3_MAX;

	return rounding->power_of_two && !isnan(scale) ? f32_from_bits((f32_bits(scale) + fraction) & ~fraction)
						       : scale;
}

static inline vec group_scale(const struct rounding *rounding, const float *values, size_t n)
{
	switch (rounding->kind) {
	case ROUNDING_E4M3_DYNAMIC:
		return vec_splat(dynamic_scale(rounding, group_amax(values, n)));
	case ROUNDING_NVFP4:
		return round_to(E4M3, vec_splat(group_amax(values, n) / E2M1_MAX / rounding->scale)) * rounding->scale;
	default:
		return vec_splat(rounding->scale);
	}
}

static void round_row(const struct rounding *rounding, float *out, const float *in, uint32_t length)
{
	const size_t group = rounding->kind == ROUNDING_E4M3_STATIC ? length : rounding->group;
	const struct minifloat format = rounding->kind == ROUNDING_NVFP4 ? E2M1 : E4M3;

	for (size_t first = 0; first < length; first += group) {
		size_t end = MIN(first + group, length);
		vec scale = group_scale(rounding, in + first, end - first);

		for (size_t i = first; i < end; i += LANES) {
			vec x = *(const vec *)(in + i) / scale;

			*(vec *)(out + i) = vec_select(scale == 0, scale, round_to(format, x) * scale);
		}
	}
}

/* Adding 1.5 * 2^23 leaves the nearest integer in the low bits. A NaN is kept by its scale. */
TEMPLATE void round_group_to_bytes(const struct rounding *rounding, struct byte_group *restrict out, const float *in,
				   size_t n)
{
	const bool e2m1 = rounding->kind == ROUNDING_NVFP4;
	const vec scale = e2m1 ? group_scale(rounding, in, n) : vec_splat(group_amax(in, n) / INT8_MAX);
	int32_t codes[RUN_INPUTS], sum = 0;

	for (size_t i = 0; i < n; i += LANES) {
		vec x = vec_load(vec, in + i) / scale;

		if (e2m1)
			x = 2 * round_to(E2M1, x);
		x += 0x1.8p23f;
		memcpy(codes + i, &x, sizeof x);
	}
	for (size_t i = 0; i < n; i++) {
		out->codes[i] = (int8_t)codes[i];
		sum += (int8_t)codes[i];
	}
	out->scale = e2m1 ? scale[0] / 2 : scale[0];
	out->scaled_sum = out->scale * (float)sum;
	out->negated_sum = -sum;
}

TEMPLATE void round_groups_to_bytes(const struct packed *weights, char *out, const float *in, size_t group)
{
	const size_t inputs = weights->inputs;

	for (size_t first = 0; first < ROUND_UP(inputs, RUN_INPUTS); first += group) {
		const float *from = in + MIN(first, inputs);
		float padded[RUN_INPUTS];

		if (first + group > inputs)
			from = memcpy(memset(padded, 0, sizeof padded), from,
				      (size_t)(in + inputs - from) * sizeof *from);
		round_group_to_bytes(&weights->input.rounding, (void *)out, from, group);
		out += sizeof(struct byte_group) + group;
	}
}

static void round_to_bytes(const struct packed *weights, float *out, const float *in)
{
	if (weights->input.dot_group == RUN_INPUTS)
		round_groups_to_bytes(weights, (char *)out, in, RUN_INPUTS);
	else
		round_groups_to_bytes(weights, (char *)out, in, RUN_INPUTS / 2);
}

/* The padding becomes zeros, since a tile multiplies whole turns. */
static bool round_to_bf16(float *out, const float *in, uint32_t length)
{
	uint16_t *restrict halves = (uint16_t *)out;
	uint32_t dropped = 0;

	for (size_t i = 0; i < length; i++) {
		dropped |= f32_bits(in[i]);
		halves[i] = f32_to_bf16(in[i]);
	}
	memset(halves + length, 0, -length % FLOAT_STEP_INPUTS * sizeof *halves);
	return (uint16_t)dropped == 0;
}

/* ---- Sums ---- */

static void combine(float *out, const float *const *terms, const float *weights, uint32_t n_terms, uint32_t length)
{
	for (size_t i = 0; i < length; i += LANES) {
		vec sum = { 0 };

		for (uint32_t t = 0; t < n_terms; t++)
			sum = vec_fma(*(const vec *)(terms[t] + i), vec_splat(weights[t]), sum);
		/* Which of two NaNs an instruction passes on depends on register allocation, and so on the tile. */
		*(vec *)(out + i) = vec_select(sum <= INFINITY, sum, vec_splat(NAN));
	}
}
