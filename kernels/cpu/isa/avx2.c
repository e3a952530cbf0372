/* 16 registers: 12 sums, and 4 for weights and inputs. */
#include "kernels/cpu/isa/avx2.h"

#define FAMILY family_avx2
#define SUM_REGISTERS 12
#define WIDEN_ROWS 49
#define STREAM_LEAD_BYTES 1024
#define DOT_GEMM dot_gemm_avx2
#define DOT_VECTORS 1
#define DOT_ROWS 2
#define DOT_SIGNED_BITS 8
#define DOT_NARROW 1

#include "kernels/cpu/simd/dot.h"
#include "kernels/cpu/simd/kernels.h"

/* The instruction takes unsigned weights and gives sums of two products. Two 8-bit codes would overflow those, so they
 * are signed and pass their signs to the inputs. */
TEMPLATE void dot_add(struct dot_sum *sum, bvec weights, bvec inputs, int bits, int quad, int quads)
{
	__m256i w = (__m256i)weights, x = (__m256i)inputs;

	if (bits >= DOT_SIGNED_BITS) {
		x = _mm256_sign_epi8(x, w);
		w = _mm256_abs_epi8(w);
	}

	const __m256i pairs = _mm256_maddubs_epi16(w, x);

	sum->narrow = (ivec)(quad % narrow_quads(bits) ? _mm256_add_epi16((__m256i)sum->narrow, pairs) : pairs);
	KEEP_IN_REGISTER(sum->narrow);
	if ((quad + 1) % narrow_quads(bits) == 0 || quad + 1 == quads)
		sum->total += (ivec)_mm256_madd_epi16((__m256i)sum->narrow, _mm256_set1_epi16(1));
}
