/* The instructions that vector.h asks for, in AVX2. */
#pragma once

#include <immintrin.h>

#define LANES 8

#include "kernels/cpu/simd/vector.h"

static inline vec vec_fma(vec a, vec b, vec c)
{
	return _mm256_fmadd_ps(a, b, c);
}

static inline vec vec_from_f16(hvec halves)
{
	return _mm256_cvtph_ps((__m128i)halves);
}

static inline bvec bytes_look_up(byte_table table, bvec indices)
{
	return (bvec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)indices);
}

static inline ivec vec_load_i8(const void *bytes)
{
	return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes));
}

static inline uvec vec_load_u8(const void *bytes)
{
	return (uvec)_mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes));
}

static inline uvec vec_load_u16(const void *halves)
{
	return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(halves));
}
