/* The instructions that vector.h asks for, in NEON. */
#pragma once

#include <arm_neon.h>

#define LANES 4

#include "kernels/cpu/simd/vector.h"

static inline vec vec_fma(vec a, vec b, vec c)
{
	return (vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

static inline vec vec_from_f16(hvec halves)
{
	return (vec)vcvt_f32_f16((float16x4_t)halves);
}

static inline bvec bytes_look_up(byte_table table, bvec indices)
{
	return (bvec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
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
