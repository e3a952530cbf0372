#include <ptx.cuh>

#include "tests/bundle/ceilings.h"

/* Two BF16 values of either sign, from 0.5 to 1. Zeros would draw less power, and so run at a higher clock. */
DEVICE uint32_t noise(uint32_t index)
{
	return ((index + 1) * 0x9e3779b9U & 0x807f807fU) | 0x3f003f00U;
}

template <int BLOCKS>
DEVICE void keep(const ceiling_args &args, const float (&sums)[BLOCKS][4])
{
	float total = 0;

#pragma unroll
	for (int i = 0; i < BLOCKS * 4; i++)
		total += sums[i / 4][i % 4];
	if (total == 1)
		*(float *)args.data = total;
}

extern "C" __global__ void __launch_bounds__(CEILING_THREADS) ceiling_read(ceiling_args args)
{
	const uint4 *from =
		(const uint4 *)args.data + (uint64_t)blockIdx.x * CEILING_THREADS * CEILING_LOADS + threadIdx.x;
	uint32_t bits = 0;

#pragma unroll
	for (uint64_t i = 0; i < CEILING_LOADS; i++) {
		const uint4 v = from[i * CEILING_THREADS];

		bits ^= v.x ^ v.y ^ v.z ^ v.w;
	}
	if (bits == 1)
		*(uint32_t *)args.data = bits;
}

extern "C" __global__ void __launch_bounds__(CEILING_THREADS) ceiling_mma(ceiling_args args)
{
	const uint32_t own = threadIdx.x * 16, a[4] = { noise(own), noise(own + 1), noise(own + 2), noise(own + 3) };
	float sums[CEILING_MMA_SUMS][4] = {};

	for (uint32_t round = 0; round < args.rounds; round++)
#pragma unroll
		for (uint32_t i = 0; i < CEILING_MMA_SUMS; i++)
			mma_bf16(sums[i], a, noise(own + 4 + i), noise(own + 5 + i));
	keep(args, sums);
}

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#include <ptx_sm90.cuh>

#include "kernels/cuda/descriptor.h"

extern "C" __global__ void __launch_bounds__(CEILING_THREADS) ceiling_wgmma(ceiling_args args)
{
	const uint32_t a = shared_address(shared_memory()), b = a + 64 * 128;
	float sums[CEILING_WGMMA_TOKENS / 8][4] = {};

	for (uint32_t i = threadIdx.x; i < CEILING_SHARED_BYTES / sizeof i; i += CEILING_THREADS)
		((uint32_t *)shared_memory())[i] = noise(i);
	fence_proxy_async();
	__syncthreads();
	wgmma_pin(sums);
#pragma unroll 1
	for (uint32_t round = 0; round < args.rounds; round++) {
		wgmma_fence();
#pragma unroll
		for (uint32_t step = 0; step < 128; step += 32)
			wgmma_bf16(sums, SWIZZLED_DESCRIPTOR(a + step), SWIZZLED_DESCRIPTOR(b + step), true);
		wgmma_commit();
		wgmma_wait<1>();
	}
	wgmma_wait<0>();
	wgmma_pin(sums);
	keep(args, sums);
}
#endif
