/* Every activation is a curve of the gate, times a function of `up`; or that curve of `up` alone. Each curve is a type,
 * so that the choice among them lies outside any loop. A NaN stays one. */
#pragma once

#include "kernels/cuda/device.cuh"

constexpr float LOG2_E = 1.44269504F;

/* x * sigmoid(slope * gate) */
DEVICE float swish(float x, float gate, float slope)
{
	return x * fast_reciprocal(1.0F + fast_exp2(gate * (slope * -LOG2_E)));
}

DEVICE float swish(float x, float slope)
{
	return swish(x, x, slope);
}

/* This is what multiplies the curve of a gate, in all activations but one. */
struct ClampedUp {
	static constexpr uint32_t UNROLL =
		4; /* so many of a thread's values overlap; a long curve takes one at a time */

	DEVICE float of_up(const activation &a, float up)
	{
		return max_or_nan(min_or_nan(up, a.limit), -a.limit) + a.beta;
	}
};

/* With the default parameters, this is SiLU. */
struct CappedSwish : ClampedUp {
	DEVICE float of(const activation &a, float x)
	{
		return swish(min_or_nan(x, a.limit), a.alpha);
	}
};

struct SiluStep : ClampedUp {
	DEVICE float of(const activation &a, float x)
	{
		return min_or_nan(swish(x, 1.0F), a.limit);
	}
};

struct Gelu : ClampedUp {
	static constexpr uint32_t UNROLL = 1;

	DEVICE float of(const activation &, float x)
	{
		constexpr float ROOT_OF_HALF = 0.70710678F;

		return 0.5F * x * (1.0F + erff(x * ROOT_OF_HALF));
	}
};

/* (1 + tanh(y)) / 2 is sigmoid(2y). */
struct TanhGelu : ClampedUp {
	DEVICE float of(const activation &, float x)
	{
		constexpr float ROOT_OF_8_OVER_PI = 1.59576912F;

		return swish(x, fmaf(x * x, 0.044715F * ROOT_OF_8_OVER_PI, ROOT_OF_8_OVER_PI));
	}
};

struct Relu : ClampedUp {
	DEVICE float of(const activation &a, float x)
	{
		const float positive = max_or_nan(x, 0.0F);

		return a.kind == ACTIVATION_RELU ? positive : positive * positive;
	}
};

struct Situ {
	static constexpr uint32_t UNROLL = 1;

	DEVICE float soft_clamp(float x, float limit)
	{
		return isinf(limit) ? x : limit * tanhf(x * fast_reciprocal(limit));
	}

	DEVICE float of(const activation &a, float x)
	{
		return swish(soft_clamp(x, a.alpha), x, 1.0F);
	}

	DEVICE float of_up(const activation &a, float up)
	{
		return soft_clamp(up, a.limit);
	}
};

/* Calls visit() with the curve's type, unless the activation is the identity. */
template <typename Visit>
DEVICE void with_curve(enum activation_kind kind, Visit visit)
{
	if (kind == ACTIVATION_SWIGLU || kind == ACTIVATION_SILU)
		visit(CappedSwish{});
	else if (kind == ACTIVATION_GEGLU_TANH || kind == ACTIVATION_GELU_TANH)
		visit(TanhGelu{});
	else if (kind == ACTIVATION_RELU || kind == ACTIVATION_RELU_SQUARED)
		visit(Relu{});
	else if (kind == ACTIVATION_GEGLU || kind == ACTIVATION_GELU)
		visit(Gelu{});
	else if (kind == ACTIVATION_SWIGLU_STEP)
		visit(SiluStep{});
	else if (kind == ACTIVATION_SITU)
		visit(Situ{});
}
