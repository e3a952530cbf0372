/* Takes the place of kernels/cuda/ptx.cuh when kernels are compiled for the emulator. */
#pragma once

#include "tests/gpusim/include/builtins.h"

#define DEVICE static __device__ __forceinline__

using gpusim::await_turn;

DEVICE uint8_t *shared_memory()
{
	return gpusim::shared_base();
}

DEVICE uint32_t shared_address(const void *pointer)
{
	return gpusim::shared_address_of(pointer);
}

DEVICE void cp_async_16(uint32_t shared, const void *global, uint32_t bytes)
{
	gpusim::async_copy(shared, global, bytes);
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
