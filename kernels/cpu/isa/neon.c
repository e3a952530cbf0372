/* 32 registers: 24 sums, and the rest for weights and inputs. Needs the dot products of Armv8.2, which Graviton has had
 * since its second generation. */
#include "kernels/cpu/isa/neon.h"

#define FAMILY family_neon
#define SUM_REGISTERS 24
#define WIDEN_ROWS 13
#define STREAM_LEAD_BYTES 2048
#define DOT_GEMM dot_gemm_neon
#define DOT_VECTORS 2
#define DOT_ROWS 4
#define DOT_SIGNED_BITS 0
#define DOT_NARROW 0

#include "kernels/cpu/simd/dot.h"
#include "kernels/cpu/simd/kernels.h"

TEMPLATE void dot_add(struct dot_sum *sum, bvec weights, bvec inputs, int bits, int quad, int quads)
{
	sum->total = (ivec)vdotq_s32((int32x4_t)sum->total, (int8x16_t)weights, (int8x16_t)inputs);
}
