/* The GEMM for bytes with AVX-512 VNNI. A slice takes 16 registers, its sums 8, and its scales and offsets 4. */
#include "kernels/cpu/isa/avx512.h"

#define DOT_GEMM dot_gemm_avx512_vnni
#define DOT_VECTORS 2
#define DOT_ROWS 4
#define DOT_SIGNED_BITS 9
#define DOT_NARROW 0

#include "kernels/cpu/simd/dot.h"

TEMPLATE void dot_add(struct dot_sum *sum, bvec weights, bvec inputs, int bits, int quad, int quads)
{
	sum->total = (ivec)_mm512_dpbusd_epi32((__m512i)sum->total, (__m512i)weights, (__m512i)inputs);
	KEEP_IN_REGISTER(sum->total);
}
