/* The inline PTX that needs sm_90a. Kernels include it as <ptx_sm90.cuh>. Addresses are of shared memory unless they
 * are pointers. */
#pragma once

#include <ptx.cuh>

/* ---- Spinning ---- */

/* The GPU's timer counts nanoseconds, so its high word ticks every 4.3 s. A sound kernel waits for milliseconds. */
constexpr int32_t SPIN_LIMIT_TICKS = 2;

DEVICE uint32_t timer_ticks()
{
	uint32_t ticks;

	asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(ticks));
	return ticks;
}

/* For sm_90a this is the same machine instruction as `trap`. With `trap` in a kernel, ptxas 13.0 stops using the
 * registers that setmaxnreg claims, and spills. */
DEVICE void trap()
{
	asm volatile("brkpt;");
}

/* Traps after 4 to 9 s, so that a deadlock costs one context and does not hold the GPU for ever. */
template <typename Condition>
DEVICE void spin_until(Condition holds)
{
	if (holds())
		return;

	const uint32_t start = timer_ticks();

	while (!holds())
		if ((int32_t)(timer_ticks() - start) >= SPIN_LIMIT_TICKS)
			trap();
}

/* ---- Barriers ---- */

/* Waits for `threads` threads that name the same barrier, from 1 to 15. */
template <int ID>
DEVICE void named_barrier(uint32_t threads)
{
	asm volatile("bar.sync %0, %1;" ::"n"(ID), "r"(threads) : "memory");
}

/* An mbarrier is 8 bytes. Its phase ends once it has had so many arrivals, and all the bytes that it was to expect. */
DEVICE void mbarrier_init(uint32_t barrier, uint32_t arrivals)
{
	asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive(uint32_t barrier)
{
	asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void mbarrier_arrive_expecting(uint32_t barrier, uint32_t bytes)
{
	asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/* Arrives once all of this thread's cp.async copies so far have landed, and returns at once. */
DEVICE void mbarrier_arrive_after_copies(uint32_t barrier)
{
	asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

/* Waits until the phase of that parity is over. The first has parity 0, so a wait for 1 passes at the start. */
DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity)
{
	spin_until([=] {
		uint32_t over;

		asm volatile("{\n"
			     ".reg .pred over;\n"
			     "mbarrier.try_wait.parity.shared::cta.b64 over, [%1], %2;\n"
			     "selp.u32 %0, 1, 0, over;\n"
			     "}"
			     : "=r"(over)
			     : "r"(barrier), "r"(parity)
			     : "memory");
		return over != 0;
	});
}

/* As cp_async_16(), for one word. */
DEVICE void cp_async_4(uint32_t shared, const void *global)
{
	asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
}

/* ---- Counters in global memory, by which blocks wait for each other ---- */

/* Publishes what this thread has written, and what others wrote before a barrier with it. */
DEVICE void count_up(uint32_t *counter)
{
	asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

DEVICE void await_count(const uint32_t *counter, uint32_t count)
{
	spin_until([=] {
		uint32_t seen;

		asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
		return seen >= count;
	});
}

/* ---- The async proxy, through which bulk copies and wgmma reach shared memory ---- */

/* This must lie between an ordinary read or write of shared memory and their later use of the same bytes. */
DEVICE void fence_proxy_async()
{
	asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* Counts the bytes against the barrier as they land. They and both addresses are multiples of 16. */
DEVICE void bulk_copy(uint32_t shared, const void *global, uint32_t bytes, uint32_t barrier)
{
	asm volatile(
		"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(shared),
		"l"(global), "r"(bytes), "r"(barrier)
		: "memory");
}

DEVICE void prefetch_to_l2(const void *global, uint32_t bytes)
{
	asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

/* ---- Warpgroups ---- */

template <int REGISTERS>
DEVICE void give_up_registers()
{
	asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS>
DEVICE void claim_registers()
{
	asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

/* Comes between other uses of registers and a wgmma that takes them. */
DEVICE void wgmma_fence()
{
	asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit()
{
	asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/* Waits until at most PENDING of this warp's committed groups are unfinished. */
template <int PENDING>
DEVICE void wgmma_wait()
{
	asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

/* Keeps the compiler from moving uses of the sums past a fence or a wait. */
template <int BLOCKS>
DEVICE void wgmma_pin(float (&d)[BLOCKS][4])
{
#pragma unroll
	for (int i = 0; i < BLOCKS * 4; i++)
		asm volatile("" : "+f"(d[i / 4][i % 4])::"memory");
}

/* wgmma_bf16(d, a, b) and wgmma_f16() start d[64 x N] += a[64 x 16] * b[N x 16] for a warpgroup. b is a descriptor. So
 * is a, or else it is the warp's 16 rows as for mma. d holds those rows too, as N / 8 results of mma.
 *
 * wgmma_e4m3<ADD>(d, a, b) has 32 values along K, and overwrites d unless ADD. */

/* clang-format off */
#define SUMS_16(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3]), \
	"+f"(d[(i) + 1][0]), "+f"(d[(i) + 1][1]), "+f"(d[(i) + 1][2]), "+f"(d[(i) + 1][3])
#define SUMS_32(i) SUMS_16(i), SUMS_16((i) + 2)
#define SUMS_64(i) SUMS_32(i), SUMS_32((i) + 4)
#define SUMS_128(i) SUMS_64(i), SUMS_64((i) + 8)
#define SUMS_192(i) SUMS_128(i), SUMS_64((i) + 16)

#define TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, " \
	"%" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 TEN() "%10, %11, %12, %13, %14, %15"
#define NAMES_64 TEN() TEN(1) TEN(2) "%30, %31"
#define NAMES_128 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63"
#define NAMES_192 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) "%90, %91, %92, %93, %94, %95"

#define WGMMA_HEAD(type, n, k) \
	"wgmma.mma_async.sync.aligned.m64n" #n "k" #k ".f32." #type "." #type " {" NAMES_##n "}, "

/* The inputs are numbered after the sums. The constants say: add to d, negate nothing, and transpose nothing. */
#define WGMMA(type, n, i0, i1, i2, i3, i4) \
	DEVICE void wgmma_##type(float (&d)[(n) / 8][4], uint64_t a, uint64_t b) \
	{ \
		asm volatile(WGMMA_HEAD(type, n, 16) "%" #i0 ", %" #i1 ", 1, 1, 1, 0, 0;" : SUMS_##n(0) : "l"(a), "l"(b)); \
	} \
	DEVICE void wgmma_##type(float (&d)[(n) / 8][4], const uint32_t (&a)[4], uint64_t b) \
	{ \
		asm volatile(WGMMA_HEAD(type, n, 16) "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", 1, 1, 1, 0;" \
			     : SUMS_##n(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)); \
	}

#define WGMMA_SIZES(type) \
	WGMMA(type, 16, 8, 9, 10, 11, 12) \
	WGMMA(type, 32, 16, 17, 18, 19, 20) \
	WGMMA(type, 64, 32, 33, 34, 35, 36) \
	WGMMA(type, 128, 64, 65, 66, 67, 68) \
	WGMMA(type, 192, 96, 97, 98, 99, 100)

#define WGMMA_E4M3(n, i0, i1, i2, i3, i4, i5) \
	template <bool ADD> \
	DEVICE void wgmma_e4m3(float (&d)[(n) / 8][4], const uint4 &a, uint64_t b) \
	{ \
		asm volatile(WGMMA_HEAD(e4m3, n, 32) "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", %" #i5 ", 1, 1;" \
			     : SUMS_##n(0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(int{ ADD })); \
	}

WGMMA_E4M3(16, 8, 9, 10, 11, 12, 13)
WGMMA_E4M3(32, 16, 17, 18, 19, 20, 21)
WGMMA_E4M3(64, 32, 33, 34, 35, 36, 37)
WGMMA_E4M3(128, 64, 65, 66, 67, 68, 69)

#pragma nv_diag_suppress declared_but_not_referenced
WGMMA_SIZES(bf16)
WGMMA_SIZES(f16)
#pragma nv_diag_default declared_but_not_referenced
/* clang-format on */
