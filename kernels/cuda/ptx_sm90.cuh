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

/* Traps after 4 to 9 s, so that a deadlock costs one context and does not hold the GPU for ever.
 *
 * Only whole warps should spin. If ptxas sees that a lone lane may, it takes the warp for divergent from there on, and
 * stops using uniform registers. */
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
DEVICE void named_barrier(uint32_t id, uint32_t threads)
{
	asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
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

/* Returns a policy for bulk_copy(). L2 evicts what is read once before anything else. */
DEVICE uint64_t l2_policy(bool read_once)
{
	uint64_t first, normal;

	asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
	asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
	return read_once ? first : normal;
}

/* Counts the bytes against the barrier as they land. They and both addresses are multiples of 16. */
DEVICE void bulk_copy(uint32_t shared, const void *global, uint32_t bytes, uint32_t barrier, uint64_t policy)
{
	asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
		     "[%0], [%1], %2, [%3], %4;" ::"r"(shared),
		     "l"(global), "r"(bytes), "r"(barrier), "l"(policy)
		     : "memory");
}

DEVICE void prefetch_to_l2(const void *global, uint32_t bytes)
{
	asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

/* ---- Warpgroups ---- */

/* For a whole warp: true in one lane. ptxas then knows that the lane is alone, and issues its bulk copy with no loop.
 */
DEVICE bool elect_one()
{
	uint32_t elected;

	asm volatile("{\n"
		     ".reg .pred elected;\n"
		     "elect.sync _|elected, 0xffffffff;\n"
		     "selp.u32 %0, 1, 0, elected;\n"
		     "}"
		     : "=r"(elected));
	return elected != 0;
}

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

/* Keeps it from putting off the making of an operand until after a wait. */
DEVICE void wgmma_pin(uint32_t (&a)[4])
{
	asm volatile("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

/* wgmma_bf16(d, a, b, add) and wgmma_f16() start d[64 x N] += a[64 x 16] * b[N x 16] for a warpgroup, or overwrite d
 * unless `add`. b is a descriptor. So is a, or else it is the warp's 16 rows as for mma, which must then stay as they
 * are until the wait. d holds those rows too, as N / 8 results of mma.
 *
 * wgmma_e4m3() has 32 values along K. */

/* clang-format off */
#define SUMS_16(i) "+f"(d[i][0]), "+f"(d[i][1]), "+f"(d[i][2]), "+f"(d[i][3]), \
	"+f"(d[(i) + 1][0]), "+f"(d[(i) + 1][1]), "+f"(d[(i) + 1][2]), "+f"(d[(i) + 1][3])
#define SUMS_32(i) SUMS_16(i), SUMS_16((i) + 2)
#define SUMS_64(i) SUMS_32(i), SUMS_32((i) + 4)
#define SUMS_96(i) SUMS_64(i), SUMS_32((i) + 8)
#define SUMS_128(i) SUMS_64(i), SUMS_64((i) + 8)
#define SUMS_160(i) SUMS_128(i), SUMS_32((i) + 16)
#define SUMS_192(i) SUMS_128(i), SUMS_64((i) + 16)

#define TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, " \
	"%" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 TEN() "%10, %11, %12, %13, %14, %15"
#define NAMES_64 TEN() TEN(1) TEN(2) "%30, %31"
#define NAMES_96 TEN() TEN(1) TEN(2) TEN(3) "%40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_128 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63"
#define NAMES_160 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_192 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) "%90, %91, %92, %93, %94, %95"

#define WGMMA_HEAD(type, n, k, add) \
	"{\n.reg .pred adds;\nsetp.ne.b32 adds, %" #add ", 0;\n" \
	"wgmma.mma_async.sync.aligned.m64n" #n "k" #k ".f32." #type "." #type " {" NAMES_##n "}, "

/* The inputs are numbered after the sums. The constants say: negate nothing, and transpose nothing. */
#define WGMMA_SHARED(type, n, i0, i1, i2) \
	DEVICE void wgmma_##type(float (&d)[(n) / 8][4], uint64_t a, uint64_t b, bool add) \
	{ \
		asm volatile(WGMMA_HEAD(type, n, 16, i2) "%" #i0 ", %" #i1 ", adds, 1, 1, 0, 0;\n}" \
			     : SUMS_##n(0) : "l"(a), "l"(b), "r"(int{ add })); \
	}

#define WGMMA_REGISTERS(type, n, k, constants, i0, i1, i2, i3, i4, i5) \
	DEVICE void wgmma_##type(float (&d)[(n) / 8][4], const uint32_t (&a)[4], uint64_t b, bool add) \
	{ \
		asm volatile(WGMMA_HEAD(type, n, k, i5) "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", adds, " \
			     constants ";\n}" \
			     : SUMS_##n(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{ add })); \
	}

#define WGMMA(n, i0, i1, i2, i3, i4, i5) \
	WGMMA_SHARED(bf16, n, i0, i1, i2) \
	WGMMA_SHARED(f16, n, i0, i1, i2) \
	WGMMA_REGISTERS(bf16, n, 16, "1, 1, 0", i0, i1, i2, i3, i4, i5) \
	WGMMA_REGISTERS(e4m3, n, 32, "1, 1", i0, i1, i2, i3, i4, i5)

#pragma nv_diag_suppress declared_but_not_referenced
WGMMA(16, 8, 9, 10, 11, 12, 13)
WGMMA(32, 16, 17, 18, 19, 20, 21)
WGMMA(64, 32, 33, 34, 35, 36, 37)
WGMMA(96, 48, 49, 50, 51, 52, 53)
WGMMA(128, 64, 65, 66, 67, 68, 69)
WGMMA(160, 80, 81, 82, 83, 84, 85)
WGMMA(192, 96, 97, 98, 99, 100, 101)
#pragma nv_diag_default declared_but_not_referenced
/* clang-format on */
