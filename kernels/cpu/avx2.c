/* 16 registers: 12 sums, and 4 for weights and inputs. */
#include <immintrin.h>

#define FAMILY family_avx2
#define FAMILY_NAME "avx2"
#define LANES 8
#define SUM_REGISTERS 12
#define DOT_REGISTERS 8
#define WIDEN_ROWS 49
#define STREAM_LEAD_BYTES 1024

#include "kernels/cpu/simd/kernels.h"

static inline vec vec_fma(vec a, vec b, vec c)
{
	return _mm256_fmadd_ps(a, b, c);
}

static inline vec vec_from_f16(hvec halves)
{
	return _mm256_cvtph_ps((__m128i)halves);
}

static inline bvec bytes_from_e2m1(bvec codes)
{
	return (bvec)_mm256_shuffle_epi8((__m256i)(bvec){ E2M1_DOUBLED, E2M1_DOUBLED }, (__m256i)codes);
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

/* The instruction wants one side unsigned, so the weights pass their signs to the inputs. It gives sums of two
 * products, and small weights' stay in those 16 bits to the end. */
static inline ivec dot_add(ivec sum, bvec weights, bvec inputs, bool small)
{
	const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights),
						   _mm256_sign_epi8((__m256i)inputs, (__m256i)weights));

	if (small)
		return (ivec)_mm256_add_epi16((__m256i)sum, pairs);
	return sum + dot_total((ivec)pairs, true);
}

static inline ivec dot_total(ivec sum, bool small)
{
	return small ? (ivec)_mm256_madd_epi16((__m256i)sum, _mm256_set1_epi16(1)) : sum;
}
