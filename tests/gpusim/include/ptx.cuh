/* Takes the place of kernels/cuda/ptx.cuh when kernels are compiled for the emulator. */
#pragma once

#include "tests/gpusim/include/builtins.h"

#define DEVICE static __device__ __forceinline__
#define INLINED

using gpusim::await_turn;
using gpusim::prefetch_line;
using gpusim::run_ahead;

DEVICE uint8_t *shared_memory()
{
	return gpusim::shared_base();
}

DEVICE uint32_t shared_address(const void *pointer)
{
	return gpusim::shared_address_of(pointer);
}

DEVICE uint32_t count_arrival(uint32_t *counter)
{
	return atomicAdd(counter, 1U);
}

template <typename Vector>
DEVICE void store_global(void *to, const Vector &v)
{
	*static_cast<Vector *>(to) = v;
}

DEVICE void cp_async_16(uint32_t shared, const void *global, uint32_t bytes)
{
	gpusim::async_copy(shared, global, bytes);
}

DEVICE void cp_async_4(uint32_t shared, const void *global)
{
	gpusim::async_copy_word(shared, global);
}

DEVICE void cp_async_commit()
{
	gpusim::async_commit();
}

template <int PENDING>
DEVICE void cp_async_wait()
{
	gpusim::async_wait(PENDING);
}

DEVICE void ldmatrix_x4(uint32_t (&r)[4], uint32_t shared, CALL_SITE)
{
	gpusim::load_matrices(r, shared, line);
}

DEVICE uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b)
{
	return (a & mask) | (b & ~mask);
}

DEVICE uint32_t in_both_halves(uint32_t word, uint32_t half)
{
	return (word >> 16 * half & 0xffff) * 0x10001;
}

/* As in the PTX manual, -0 is less than +0. */
DEVICE float min_or_nan(float a, float b)
{
	return isnan(a) || isnan(b) ? NAN : a < b || (a == b && signbit(a)) ? a : b;
}

DEVICE float max_or_nan(float a, float b)
{
	return -min_or_nan(-a, -b);
}

DEVICE float flush_subnormal(float x)
{
	return fabsf(x) < 0x1p-126F ? copysignf(0, x) : x;
}

DEVICE float fast_exp2(float x)
{
	return flush_subnormal(exp2f(x));
}

DEVICE float fast_reciprocal(float x)
{
	return flush_subnormal(1 / flush_subnormal(x));
}

DEVICE uint32_t bf16_pair(float low, float high)
{
	return __bfloat16_as_ushort(__float2bfloat16_rn(low)) |
	       uint32_t{ __bfloat16_as_ushort(__float2bfloat16_rn(high)) } << 16;
}

DEVICE uint32_t f16_pair(float low, float high)
{
	return __half_as_ushort(__float2half_rn(low)) | uint32_t{ __half_as_ushort(__float2half_rn(high)) } << 16;
}

DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c)
{
	return gpusim::exact_fma_bf16x2(a, b, c);
}

DEVICE void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, CALL_SITE)
{
	gpusim::multiply_bf16(d, a, b0, b1, line);
}

DEVICE void mma_f16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, CALL_SITE)
{
	gpusim::multiply_f16(d, a, b0, b1, line);
}
