/* Takes the place of kernels/cuda/ptx_sm90.cuh when kernels are compiled for the emulator. */
#pragma once

#include <ptx.cuh>

using gpusim::await_count;
using gpusim::bulk_copy;
using gpusim::count_up;
using gpusim::fence_proxy_async;
using gpusim::mbarrier_arrive_after_copies;
using gpusim::mbarrier_init;
using gpusim::mbarrier_wait;
using gpusim::prefetch_to_l2;

DEVICE void cp_async_4(uint32_t shared, const void *global)
{
	gpusim::async_copy_word(shared, global);
}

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

#define WGMMA(type, TYPE)                                                                                              \
	template <unsigned BLOCKS>                                                                                     \
	DEVICE void wgmma_##type(float(&d)[BLOCKS][4], uint64_t a, uint64_t b, CALL_SITE)                              \
	{                                                                                                              \
		gpusim::wgmma({ d[0], BLOCKS * 8, gpusim::Wgmma::TYPE, nullptr, a, b }, line);                         \
	}                                                                                                              \
	template <unsigned BLOCKS>                                                                                     \
	DEVICE void wgmma_##type(float(&d)[BLOCKS][4], const uint32_t(&a)[4], uint64_t b, CALL_SITE)                   \
	{                                                                                                              \
		gpusim::wgmma({ d[0], BLOCKS * 8, gpusim::Wgmma::TYPE, a, 0, b }, line);                               \
	}
WGMMA(bf16, BF16)
WGMMA(f16, F16)
#undef WGMMA

template <bool ADD, unsigned BLOCKS>
DEVICE void wgmma_e4m3(float (&d)[BLOCKS][4], const uint4 &a, uint64_t b, CALL_SITE)
{
	const uint32_t words[] = { a.x, a.y, a.z, a.w };

	gpusim::wgmma({ d[0], BLOCKS * 8, gpusim::Wgmma::E4M3, words, 0, b, !ADD }, line);
}
