/* All of moed's inline PTX. Kernels include it as <ptx.cuh>, and no other CUDA header. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <stdint.h>

#define DEVICE static __device__ __forceinline__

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

/* Starts a copy of `bytes` (0 or 16) from global memory, and zeroes the rest of the 16. Both sides are aligned to 16.
 */
DEVICE void cp_async_16(uint32_t shared, const void *global, uint32_t bytes)
{
	asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global), "r"(bytes) : "memory");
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
