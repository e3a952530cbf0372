/* The GEMM for bytes with AVX-VNNI. A slice takes 8 registers, its sums 4, and its scales and offsets 2. */
#include "kernels/cpu/isa/avx2.h"

#define DOT_GEMM dot_gemm_avx_vnni
#define DOT_VECTORS 1
#define DOT_ROWS 4
#define DOT_SIGNED_BITS 9
#define DOT_NARROW 0

#include "kernels/cpu/simd/dot.h"

TEMPLATE void dot_add(struct dot_sum *sum, bvec weights, bvec inputs, int bits, int quad, int quads)
{
	sum->total = (ivec)_mm256_dpbusd_avx_epi32((__m256i)sum->total, (__m256i)weights, (__m256i)inputs);
	KEEP_IN_REGISTER(sum->total);
}
