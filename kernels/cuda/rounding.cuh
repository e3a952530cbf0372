/* The steps of rounding an input to FP8 that moe_transform shares with the GEMM. */
#pragma once

#include "kernels/cuda/vec8.cuh"

constexpr uint32_t INPUT_SPAN = 1 << INPUT_SPAN_SHIFT;

/* Magnitudes are compared by their bits, so that a NaN wins. */
DEVICE uint32_t amax_bits(const Vec8 &vec)
{
	uint32_t bits = __float_as_uint(ROUNDING_MIN_AMAX);

#pragma unroll
	for (float value : vec.value)
		bits = larger(bits, __float_as_uint(value) & INT32_MAX);
	return bits;
}

/* Of the GROUP values around this thread's. */
template <uint32_t GROUP>
DEVICE float group_amax(const Vec8 &vec)
{
	uint32_t bits = amax_bits(vec);

#pragma unroll
	for (int distance = 1; distance < int{ GROUP / ROW_THREAD_COLUMNS }; distance *= 2)
		bits = larger(bits, __shfl_xor_sync(ALL_LANES, bits, distance));
	return __uint_as_float(bits);
}

DEVICE float dynamic_scale(const rounding &rounding, float amax)
{
	constexpr uint32_t FRACTION = 0x7fffff;
	const float scale = amax / E4M3_MAX;

	if (!rounding.power_of_two || scale != scale)
		return scale;
	return __uint_as_float((__float_as_uint(scale) + FRACTION) & ~FRACTION);
}

/* For a whole warp. Two neighbours hold a run of 16 values, and each returns half of it in the order of LAYOUT_FP8. */
DEVICE uint2 interleaved_codes(const Vec8 &vec)
{
	const bool far = lane_id() % 2;
	uint32_t own[2] = {};

#pragma unroll
	for (uint32_t i = 0; i < ROW_THREAD_COLUMNS; i++)
		own[i / 4] |= uint32_t{ narrow_e4m3(vec.value[i]) } << i % 4 * 8;

	const uint32_t other = __shfl_xor_sync(ALL_LANES, far ? own[0] : own[1], 1);
	const uint32_t even = far ? other : own[0], odd = far ? own[1] : other;

	return { __byte_perm(even, odd, 0x5140), __byte_perm(even, odd, 0x7362) };
}
