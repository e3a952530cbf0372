/* Takes the place of kernels/cuda/ptx_sm90.cuh when kernels are compiled for the emulator. */
#pragma once

#include <ptx.cuh>

using gpusim::await_count;
using gpusim::count_up;
using gpusim::fence_proxy_async;
using gpusim::mbarrier_arrive_after_copies;
using gpusim::mbarrier_init;
using gpusim::mbarrier_wait;
using gpusim::prefetch_to_l2;

DEVICE void named_barrier(uint32_t id, uint32_t threads)
{
	gpusim::sync_named(id, threads);
}

/* L2 is not emulated. */
DEVICE uint64_t l2_policy(bool)
{
	return 0;
}

DEVICE void bulk_copy(uint32_t shared, const void *global, uint32_t bytes, uint32_t barrier, uint64_t)
{
	gpusim::bulk_copy(shared, global, bytes, barrier);
}

/* The PTX manual does not say which lane is elected, so this one is not the first. */
DEVICE bool elect_one(CALL_SITE)
{
	return __shfl_sync(~0U, gpusim::lane(), 5, warpSize, line) == gpusim::lane();
}

DEVICE void mbarrier_arrive(uint32_t barrier)
{
	gpusim::mbarrier_arrive(barrier, 0);
}

DEVICE void mbarrier_arrive_expecting(uint32_t barrier, uint32_t bytes)
{
	gpusim::mbarrier_arrive(barrier, bytes);
}

/* Registers are not emulated. */
template <int REGISTERS>
DEVICE void give_up_registers()
{
}

template <int REGISTERS>
DEVICE void claim_registers()
{
}

template <int BLOCKS>
DEVICE void wgmma_pin(float (&)[BLOCKS][4])
{
}

DEVICE void wgmma_pin(uint32_t (&)[4])
{
}

DEVICE void wgmma_fence(CALL_SITE)
{
	gpusim::wgmma_fence(line);
}

DEVICE void wgmma_commit(CALL_SITE)
{
	gpusim::wgmma_commit(line);
}

template <int PENDING>
DEVICE void wgmma_wait(CALL_SITE)
{
	gpusim::wgmma_wait(PENDING, line);
}

#define WGMMA(type, TYPE)                                                                                              \
	template <unsigned BLOCKS>                                                                                     \
	DEVICE void wgmma_##type(float(&d)[BLOCKS][4], uint64_t a, uint64_t b, bool add, CALL_SITE)                    \
	{                                                                                                              \
		gpusim::wgmma({ d[0], BLOCKS * 8, gpusim::Wgmma::TYPE, nullptr, a, b, !add }, line);                   \
	}                                                                                                              \
	template <unsigned BLOCKS>                                                                                     \
	DEVICE void wgmma_##type(float(&d)[BLOCKS][4], const uint32_t(&a)[4], uint64_t b, bool add, CALL_SITE)         \
	{                                                                                                              \
		gpusim::wgmma({ d[0], BLOCKS * 8, gpusim::Wgmma::TYPE, a, 0, b, !add }, line);                         \
	}
WGMMA(bf16, BF16)
WGMMA(f16, F16)
WGMMA(e4m3, E4M3)
#undef WGMMA
