#include <ptx.cuh>

#include "tests/bundle/probe.h"

extern "C" __global__ void __launch_bounds__(PROBE_THREADS) probe_add(probe_args args)
{
	await_turn();

	uint32_t *words = reinterpret_cast<uint32_t *>(shared_memory() + args.shared_bytes) - PROBE_THREADS;
	const uint32_t first = blockIdx.x * PROBE_THREADS, mirrored = PROBE_THREADS - 1 - threadIdx.x;

	if (first + threadIdx.x < args.count)
		words[threadIdx.x] = reinterpret_cast<const uint32_t *>(args.from)[first + threadIdx.x];
	__syncthreads();
	if (first + mirrored < args.count)
		reinterpret_cast<uint32_t *>(args.to)[first + mirrored] = words[mirrored] + args.addend;
}
