/* 32 registers: 24 sums, and the rest for weights and inputs. Needs the dot products of Armv8.2, which Graviton has had
 * since its second generation. */
#include <arm_neon.h>

#define FAMILY family_neon
#define FAMILY_NAME "neon"
#define LANES 4
#define SUM_REGISTERS 24
#define DOT_REGISTERS 16
#define WIDEN_ROWS 13
#define STREAM_LEAD_BYTES 2048

#include "kernels/cpu/simd/kernels.h"

static inline vec vec_fma(vec a, vec b, vec c)
{
	return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

static inline vec vec_from_f16(hvec halves)
{
	return (vec)vcvt_f32_f16((float16x4_t)halves);
}

static inline bvec bytes_from_e2m1(bvec codes)
{
	return (bvec)vqtbl1q_s8((int8x16_t){ E2M1_DOUBLED }, (uint8x16_t)codes);
}

static inline uint32x2_t load_word(const void *bytes)
{
	return vdup_n_u32(vec_load(uint32_t, bytes));
}

static inline ivec vec_load_i8(const void *bytes)
{
	return (ivec)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_word(bytes))));
}

static inline uvec vec_load_u8(const void *bytes)
{
	return (uvec)vmovl_u16(vget_low_u16(vmovl_u8((uint8x8_t)load_word(bytes))));
}

static inline uvec vec_load_u16(const void *halves)
{
	return (uvec)vmovl_u16((uint16x4_t)vec_load(hvec, halves));
}

static inline ivec dot_add(ivec sum, bvec weights, bvec inputs, bool small)
{
	return (ivec)vdotq_s32((int32x4_t)sum, (int8x16_t)weights, (int8x16_t)inputs);
}

static inline ivec dot_total(ivec sum, bool small)
{
	return sum;
}
