/* What a GEMM's block does with its sums: adds the adapters' updates and the bias, activates and stores.
 *
 * A thread's sums are scattered over many tokens. Passing through shared memory lets a warp write whole lines.
 */
#pragma once

#include "kernels/cuda/gemm_shape.cuh"

template <typename S>
DEVICE void transpose(float *results, const Sums<S> &sums)
{
	float *own = results + (warp_first_token<S>() + lane_in_quad() * 2) * S::RESULT_PITCH + warp_first_row<S>() +
		     quad_id();

	sums.each([&](uint32_t i, uint32_t j, uint32_t r) {
		own[(j * 8 + r % 2) * S::RESULT_PITCH + i * FRAGMENT + r / 2 * 8] = sums.value[i][j][r];
	});
}

/* Adds factor * B (A x) to 16 tokens, which are the instruction's A operand here. A warp takes every fourth run of
 * eight rows, so all of its runs belong to one part. As in shrink.cu, the operands are permuted alike along K. */
template <typename S>
DEVICE void add_updates(float *results, const gemm_params &p, const token_tile &fragment, uint32_t first_row)
{
	constexpr uint32_t RUNS = S::ROWS / PACK_GATE_RUN / GEMM_WARPS;
	const uint32_t part_bits = p.gate == GATE_INTERLEAVED, target = p.updates.target + (group_warp() & part_bits);
	const uint32_t part_runs = p.row_tiles * (PACK_TILE / PACK_GATE_RUN) >> part_bits;
	const uint2 *upper = (const uint2 *)shrunk_input(p.updates, place_of(fragment, quad_id()), target);
	const uint2 *lower = (const uint2 *)shrunk_input(p.updates, place_of(fragment, quad_id() + 8), target);
	float *own = results + quad_id() * S::RESULT_PITCH + group_warp() * PACK_GATE_RUN + lane_in_quad() * 2;

	auto add = [&](const Update &update, float factor, uint32_t members) {
		const uint32_t vectors = update.rank / 4;
		const uint2 *b =
			(const uint2 *)update.b + (uint64_t)fragment.expert * part_runs * PACK_GATE_RUN * vectors;
		float sums[RUNS][4] = {};

#pragma unroll 1
		for (uint32_t k = 0; k < vectors; k += 4) {
			const uint2 u = __ldg(upper + k + lane_in_quad()), l = __ldg(lower + k + lane_in_quad());

#pragma unroll
			for (uint32_t i = 0; i < RUNS; i++) {
				const uint32_t run =
					(first_row / PACK_GATE_RUN + group_warp() + i * GEMM_WARPS) >> part_bits;
				const uint32_t row = smaller(run, part_runs - 1) * PACK_GATE_RUN + quad_id();
				const uint2 ranks = __ldg(b + (row * vectors + k + lane_in_quad()));

				mma(S::DTYPE, sums[i], { u.x, l.x, u.y, l.y }, ranks.x, ranks.y);
			}
		}
#pragma unroll
		for (uint32_t r = 0; r < 4; r++)
			if (members >> (quad_id() + r / 2 * 8) & 1)
#pragma unroll
				for (uint32_t i = 0; i < RUNS; i++)
					own[r / 2 * 8 * S::RESULT_PITCH + i * GEMM_WARPS * PACK_GATE_RUN + r % 2] +=
						factor * sums[i][r];
	};
	for_each_update(p.tokens, p.updates, fragment, target, add);
}

/* These compare, since fminf() would turn a NaN into the limit. */
DEVICE float cap(float x, float limit)
{
	return x > limit ? limit : x;
}

DEVICE float clamp(float x, float limit)
{
	return x < -limit ? -limit : cap(x, limit);
}

DEVICE float soft_clamp(float x, float limit)
{
	return isinf(limit) ? x : limit * tanhf(x / limit);
}

/* Every activation is a curve of the gate, times a function of `up`; or that curve of `up` alone. */
DEVICE float curve(const activation &a, float x)
{
	constexpr float ROOT_OF_HALF = 0.70710678F, ROOT_OF_8_OVER_PI = 1.59576912F;

	switch (a.kind) {
	case ACTIVATION_SWIGLU:
		x = cap(x, a.limit);
		return x * sigmoid(a.alpha * x);
	case ACTIVATION_SWIGLU_STEP:
		return cap(x * sigmoid(x), a.limit);
	case ACTIVATION_SITU:
		return soft_clamp(x, a.alpha) * sigmoid(x);
	case ACTIVATION_SILU:
		return x * sigmoid(x);
	case ACTIVATION_GEGLU:
	case ACTIVATION_GELU:
		return 0.5F * x * (1.0F + erff(x * ROOT_OF_HALF));
	case ACTIVATION_GEGLU_TANH:
	case ACTIVATION_GELU_TANH: /* (1 + tanh(y)) / 2 is sigmoid(2y) */
		return x * sigmoid(ROOT_OF_8_OVER_PI * (x + 0.044715F * x * x * x));
	case ACTIVATION_RELU:
		return x < 0.0F ? 0.0F : x;
	case ACTIVATION_RELU_SQUARED:
		return x < 0.0F ? 0.0F : x * x;
	default:
		return x;
	}
}

DEVICE float activate(const gemm_params &p, float gate, float up)
{
	const activation &a = p.activation;
	const float curved = curve(a, p.gate == GATE_NONE ? up : gate);

	if (a.kind == ACTIVATION_SITU && p.gate != GATE_NONE)
		return curved * soft_clamp(up, a.limit);
	return p.gate == GATE_NONE ? curved : curved * (clamp(up, a.limit) + a.beta);
}

DEVICE float4 load_bias(const gemm_params &p, const Work &work, uint32_t row)
{
	if (!p.bias)
		return {};
	return *(const float4 *)(p.bias + (uint64_t)work.tile.expert * p.row_tiles * PACK_TILE + work.first_row + row);
}

DEVICE float4 biased(const float *results, const float4 &bias)
{
	float4 v = *(const float4 *)results;

	return { v.x + bias.x, v.y + bias.y, v.z + bias.z, v.w + bias.w };
}

/* A thread keeps four columns of the output, and walks down the tokens. */
template <typename S>
DEVICE void store_results(const gemm_params &p, const Work &work, const float *results)
{
	const uint32_t part_bits = p.gate == GATE_INTERLEAVED, across = S::ROWS / 4 >> part_bits;
	const uint32_t column = group_thread() % across * 4;
	const uint32_t gate_row = column + part_bits * (column / PACK_GATE_RUN * PACK_GATE_RUN);
	const uint32_t up_row = gate_row + part_bits * PACK_GATE_RUN;

	if (work.first_row + up_row >= p.row_tiles * PACK_TILE)
		return;

	const float4 gate_bias = load_bias(p, work, gate_row), up_bias = load_bias(p, work, up_row);

#pragma unroll 1
	for (uint32_t t = group_thread() / across; t < work.tile.count; t += GEMM_THREADS / across) {
		const uint64_t at =
			(uint64_t)(work.tile.first + t) * p.output.pitch + (work.first_row >> part_bits) + column;
		float4 v = biased(results + t * S::RESULT_PITCH + up_row, up_bias);

		if (p.activation.kind != ACTIVATION_IDENTITY) {
			const float4 g = p.gate == GATE_IN_OUTPUT
						 ? *(const float4 *)(p.output.exact + at)
						 : biased(results + t * S::RESULT_PITCH + gate_row, gate_bias);

			v = { activate(p, g.x, v.x), activate(p, g.y, v.y), activate(p, g.z, v.z),
			      activate(p, g.w, v.w) };
		}
		if (p.output.exact)
			*(float4 *)(p.output.exact + at) = v;
		if (p.output.narrow)
			*(uint2 *)(p.output.narrow + at) =
				uint2{ narrow_pair(v.x, v.y, S::DTYPE), narrow_pair(v.z, v.w, S::DTYPE) };
	}
}

/* For one warpgroup, for which synchronize() is a barrier. No thread may still be using `results`. */
template <typename S, typename Synchronize>
DEVICE void epilogue(const gemm_params &p, const Work &work, const Sums<S> &sums, float *results,
		     Synchronize synchronize)
{
	transpose(results, sums);
	synchronize();
	if (p.updates.adapters) {
#pragma unroll 1
		for (uint32_t first = 0; first < work.tile.count; first += FRAGMENT)
			add_updates<S>(results + first * S::RESULT_PITCH, p, fragment_of(work.tile, first),
				       work.first_row);
		synchronize();
	}
	store_results<S>(p, work, results);
}
