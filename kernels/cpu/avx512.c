/* 32 registers: 24 sums, and the rest for weights and inputs. */
#include <immintrin.h>

#define FAMILY family_avx512
#define FAMILY_NAME "avx512"
#define LANES 16
#define SUM_REGISTERS 24
#define DOT_REGISTERS 16
#define WIDEN_ROWS 13
#define STREAM_LEAD_BYTES 4096

#include "kernels/cpu/simd/kernels.h"

static inline vec vec_fma(vec a, vec b, vec c)
{
	return _mm512_fmadd_ps(a, b, c);
}

static inline vec vec_from_f16(hvec halves)
{
	return _mm512_cvtph_ps((__m256i)halves);
}

static inline bvec bytes_from_e2m1(bvec codes)
{
	const bvec table = { E2M1_DOUBLED, E2M1_DOUBLED, E2M1_DOUBLED, E2M1_DOUBLED };

	return (bvec)_mm512_shuffle_epi8((__m512i)table, (__m512i)codes);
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

/* As in avx2.c. */
static inline ivec dot_add(ivec sum, bvec weights, bvec inputs, bool small)
{
	const __m512i with_signs = _mm512_mask_sub_epi8((__m512i)inputs, _mm512_movepi8_mask((__m512i)weights),
							_mm512_setzero_si512(), (__m512i)inputs);
	const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)weights), with_signs);

	if (small)
		return (ivec)_mm512_add_epi16((__m512i)sum, pairs);
	return sum + dot_total((ivec)pairs, true);
}

static inline ivec dot_total(ivec sum, bool small)
{
	return small ? (ivec)_mm512_madd_epi16((__m512i)sum, _mm512_set1_epi16(1)) : sum;
}
