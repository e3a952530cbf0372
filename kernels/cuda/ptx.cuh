/* All of moed's inline PTX. Kernels include it as <ptx.cuh>, and no other CUDA header. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <stdint.h>

#define DEVICE static __device__ __forceinline__

/* For a lambda that holds a main loop. nvcc would optimise its body first, and then again in each caller. */
#define INLINED __attribute__((always_inline))

/* The block's dynamic shared memory; kernels use no other kind. */
DEVICE uint8_t *shared_memory()
{
	extern __shared__ __align__(1024) uint8_t bytes[];
	return bytes;
}

DEVICE uint32_t shared_address(const void *pointer)
{
	return (uint32_t)__cvta_generic_to_shared(pointer);
}

/* A kernel that was launched as part of a chain starts while the one before it still runs. Every thread calls this
 * before it touches global memory. It waits for that kernel, and lets the next one start. Outside a chain it does
 * nothing. */
DEVICE void await_turn()
{
#if __CUDA_ARCH__ >= 900
	asm volatile("griddepcontrol.wait;\n"
		     "griddepcontrol.launch_dependents;" ::
			     : "memory");
#endif
}

/* After this, a thread may touch global memory ahead of await_turn(), wherever that cannot conflict with the kernel
 * before it. All earlier kernels have ended by then, and the fence drops what L1 may hold from before they did. */
DEVICE void run_ahead()
{
	asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

/* Asks L2 for the 128 bytes around an address. That is only a hint, so it may come before await_turn(). */
DEVICE void prefetch_line(const void *global)
{
	asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

/* Adds one and returns the old count. It publishes what this thread has written, and what others wrote before a barrier
 * with it; and it acquires the same from those who came earlier. */
DEVICE uint32_t count_arrival(uint32_t *counter)
{
	uint32_t before;

	asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
	return before;
}

/* nvcc splits a plain assignment of a vector into words, wherever it loses track of the alignment. */
DEVICE void store_global(void *to, const uint2 &v)
{
	asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(v.x), "r"(v.y) : "memory");
}

DEVICE void store_global(void *to, const uint4 &v)
{
	asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
		     : "memory");
}

/* Starts a copy of `bytes` (0 or 16) from global memory, and zeroes the rest of the 16. Both sides are aligned to 16.
 */
DEVICE void cp_async_16(uint32_t shared, const void *global, uint32_t bytes)
{
	asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(bytes) : "memory");
}

/* The same for one word. */
DEVICE void cp_async_4(uint32_t shared, const void *global)
{
	asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
}

DEVICE void cp_async_commit()
{
	asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most PENDING of this thread's committed groups are unfinished. */
template <int PENDING>
DEVICE void cp_async_wait()
{
	asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Loads four 8x8 matrices of 16-bit values; lane l names row l % 8 of matrix l / 8. */
DEVICE void ldmatrix_x4(uint32_t (&r)[4], uint32_t shared)
{
	asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
		     : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
		     : "r"(shared)
		     : "memory");
}

/* Takes the bits of `a` where the mask has ones, and those of `b` elsewhere. With two constants in C, nvcc spends two
 * instructions on it. */
DEVICE uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b)
{
	uint32_t d;

	asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(d) : "r"(a), "r"(b), "r"(mask));
	return d;
}

/* Written so, the copy costs nothing: ptxas makes it a modifier of the multiplication that takes it. */
DEVICE uint32_t in_both_halves(uint32_t word, uint32_t half)
{
	uint16_t low, high;
	uint32_t d;

	asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
	asm("mov.b32 %0, {%1, %1};" : "=r"(d) : "h"(half ? high : low));
	return d;
}

/* Unlike fminf() and fmaxf(), these return NaN if either operand is one. */
DEVICE float min_or_nan(float a, float b)
{
	float d;

	asm("min.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
	return d;
}

DEVICE float max_or_nan(float a, float b)
{
	float d;

	asm("max.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
	return d;
}

/* These are one instruction each. They are good to 2 units in the last place, and flush subnormals to zero. */
DEVICE float fast_exp2(float x)
{
	float d;

	asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(d) : "f"(x));
	return d;
}

DEVICE float fast_reciprocal(float x)
{
	float d;

	asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(d) : "f"(x));
	return d;
}

/* These round two values to nearest, into the halves of a word. */
DEVICE uint32_t bf16_pair(float low, float high)
{
	uint32_t d;

	asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
	return d;
}

DEVICE uint32_t f16_pair(float low, float high)
{
	uint32_t d;

	asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
	return d;
}

/* a * b + c in each half of the words, with subnormals. */
DEVICE uint32_t fma_bf16x2(uint32_t a, uint32_t b, uint32_t c)
{
	uint32_t d;

	asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
	return d;
}

/* d[16x8] += a[16x16] * b[16x8] */
DEVICE void mma_bf16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
	asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
		     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
		     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
		     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

DEVICE void mma_f16(float (&d)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1)
{
	asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
		     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
		     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
		     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
