/* No intrinsics: the compiler maps 128-bit vectors to whatever the baseline instruction set has. */
#define FAMILY family_portable
#define LANES 4
#define SUM_REGISTERS 12
#define WIDEN_ROWS 7
#define STREAM_LEAD_BYTES 2048

#include "kernels/cpu/simd/kernels.h"

static inline vec vec_fma(vec a, vec b, vec c)
{
#ifdef FP_FAST_FMAF
	return (vec){ fmaf(a[0], b[0], c[0]), fmaf(a[1], b[1], c[1]), fmaf(a[2], b[2], c[2]), fmaf(a[3], b[3], c[3]) };
#else
	return a * b + c; /* fmaf() would be a library call */
#endif
}

static inline vec vec_from_f16(hvec halves)
{
	uvec half = __builtin_convertvector(halves, uvec);
	ivec magnitude = (ivec)(half & 0x7fff);

	/* Move the exponent's bias from 15 to 127. Infinities and NaNs need all its bits set, and subnormals have none.
	 */
	ivec normal = ((magnitude << 13) + ((127 - 15) << 23)) | ((magnitude >= 0x7c00) & 0x7f800000);
	vec subnormal = __builtin_convertvector(magnitude, vec) * 0x1p-24f;

	return (vec)((uvec)vec_select(magnitude < 0x400, subnormal, (vec)normal) | (half & 0x8000) << 16);
}

static inline bvec bytes_look_up(byte_table table, bvec indices)
{
	bvec values;

	for (size_t i = 0; i < sizeof values; i++)
		values[i] = table[indices[i]];
	return values;
}

static inline ivec vec_load_i8(const void *bytes)
{
	return (ivec)(vec_load_u8(bytes) ^ 0x80) - 0x80;
}

static inline uvec vec_load_u8(const void *bytes)
{
	typedef VECTOR_OF(uint8_t, LANES) narrow;

	return __builtin_convertvector(vec_load(narrow, bytes), uvec);
}

static inline uvec vec_load_u16(const void *halves)
{
	return __builtin_convertvector(vec_load(hvec, halves), uvec) & 0xffff;
}
