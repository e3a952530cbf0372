/* The instructions that vector.h asks for, in AVX-512. */
#pragma once

#include <immintrin.h>

#define LANES 16

#include "kernels/cpu/simd/vector.h"

static inline vec vec_fma(vec a, vec b, vec c)
{
	return _mm512_fmadd_ps(a, b, c);
}

static inline vec vec_from_f16(hvec halves)
{
	return _mm512_cvtph_ps((__m256i)halves);
}

static inline bvec bytes_look_up(byte_table table, bvec indices)
{
	return (bvec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)indices);
}

static inline ivec vec_load_i8(const void *bytes)
{
	return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes));
}

static inline uvec vec_load_u8(const void *bytes)
{
	return (uvec)_mm512_cvtepu8_epi32(_mm_loadu_si128(bytes));
}

static inline uvec vec_load_u16(const void *halves)
{
	return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(halves));
}
