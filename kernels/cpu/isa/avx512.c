/* 32 registers: 24 sums, and the rest for weights and inputs. */
#include "kernels/cpu/isa/avx512.h"

#define FAMILY family_avx512
#define SUM_REGISTERS 24
#define WIDEN_ROWS 13
#define BF16_DOT "vdpbf16ps"
#define STREAM_LEAD_BYTES 4096
#define DOT_GEMM dot_gemm_avx512
#define DOT_VECTORS 2
#define DOT_ROWS 2
#define DOT_SIGNED_BITS 8
#define DOT_NARROW 1

#include "kernels/cpu/simd/dot.h"
#include "kernels/cpu/simd/kernels.h"

static inline vec vec_look_up(vec table, uvec indices)
{
	return _mm512_permutexvar_ps((__m512i)indices, table);
}

/* This works as in avx2.c. */
TEMPLATE void dot_add(struct dot_sum *sum, bvec weights, bvec inputs, int bits, int quad, int quads)
{
	__m512i w = (__m512i)weights, x = (__m512i)inputs;

	if (bits >= DOT_SIGNED_BITS) {
		x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
		w = _mm512_abs_epi8(w);
	}

	const __m512i pairs = _mm512_maddubs_epi16(w, x);

	sum->narrow = (ivec)(quad % narrow_quads(bits) ? _mm512_add_epi16((__m512i)sum->narrow, pairs) : pairs);
	KEEP_IN_REGISTER(sum->narrow);
	if ((quad + 1) % narrow_quads(bits) == 0 || quad + 1 == quads)
		sum->total += (ivec)_mm512_madd_epi16((__m512i)sum->narrow, _mm512_set1_epi16(1));
}
