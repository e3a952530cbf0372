/* Takes the place of kernels/cuda/ptx_sm90.cuh when kernels are compiled for the emulator. */
#pragma once

#include <ptx.cuh>

using gpusim::bulk_copy;
using gpusim::fence_proxy_async;
using gpusim::mbarrier_arrive_after_copies;
using gpusim::mbarrier_init;
using gpusim::mbarrier_wait;

template <int ID>
DEVICE void named_barrier(uint32_t threads)
{
	gpusim::sync_named(ID, threads);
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

#define WGMMA(type, is_f16)                                                                                            \
	template <unsigned BLOCKS>                                                                                     \
	DEVICE void wgmma_##type(float(&d)[BLOCKS][4], uint64_t a, uint64_t b, CALL_SITE)                              \
	{                                                                                                              \
		gpusim::wgmma({ d[0], BLOCKS * 8, is_f16, nullptr, a, b }, line);                                      \
	}                                                                                                              \
	template <unsigned BLOCKS>                                                                                     \
	DEVICE void wgmma_##type(float(&d)[BLOCKS][4], const uint32_t(&a)[4], uint64_t b, CALL_SITE)                   \
	{                                                                                                              \
		gpusim::wgmma({ d[0], BLOCKS * 8, is_f16, a, 0, b }, line);                                            \
	}
WGMMA(bf16, false)
WGMMA(f16, true)
#undef WGMMA
