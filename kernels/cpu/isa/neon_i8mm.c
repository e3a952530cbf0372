/* The GEMM for bytes with the matrix instructions of Armv8.6, which Graviton has had since its third generation. */
#include "kernels/cpu/isa/neon.h"

#define DOT_GEMM dot_gemm_neon_i8mm
#define DOT_VECTORS 2
#define DOT_ROWS 4
#define DOT_SIGNED_BITS 0
#define DOT_NARROW 0
#define DOT_TWO_ROWS

#include "kernels/cpu/simd/dot.h"

TEMPLATE void dot_add(struct dot_sum *sum, bvec weights, bvec inputs, int bits, int quad, int quads)
{
	sum->total = (ivec)vdotq_s32((int32x4_t)sum->total, (int8x16_t)weights, (int8x16_t)inputs);
}

/* The instruction multiplies two rows by two outputs over eight inputs, and gives its sums row by row. */
TEMPLATE void dot_two_rows(ivec *first, ivec *second, const bvec *weights, const int8_t *first_inputs,
			   const int8_t *second_inputs, int quads)
{
	int32x4_t low = (int32x4_t)vzip1q_s64((int64x2_t)*first, (int64x2_t)*second);
	int32x4_t high = (int32x4_t)vzip2q_s64((int64x2_t)*first, (int64x2_t)*second);

	UNROLL
	for (int quad = 0; quad < quads; quad += 2) {
		const int8x16_t inputs =
			vcombine_s8(vld1_s8(first_inputs + 4 * quad), vld1_s8(second_inputs + 4 * quad));
		const int32x4_t earlier = (int32x4_t)weights[quad], later = (int32x4_t)weights[quad + 1];

		low = vmmlaq_s32(low, inputs, (int8x16_t)vzip1q_s32(earlier, later));
		high = vmmlaq_s32(high, inputs, (int8x16_t)vzip2q_s32(earlier, later));
	}
	*first = (ivec)vzip1q_s64((int64x2_t)low, (int64x2_t)high);
	*second = (ivec)vzip2q_s64((int64x2_t)low, (int64x2_t)high);
}
