/* Vectors of LANES floats. */
#pragma once

#include <math.h>

#include "common/util.h"
#include "common/vectorised.h"
#include "kernels/cpu/family.h"

/* Loops are unrolled so that arrays of vectors become registers. */
#define UNROLL _Pragma("GCC unroll 16")

#define VECTOR_OF(type, n) type __attribute__((vector_size((n) * sizeof(type)), may_alias))

typedef VECTOR_OF(float, LANES) vec;
typedef VECTOR_OF(int32_t, LANES) ivec;
typedef VECTOR_OF(uint32_t, LANES) uvec;
typedef VECTOR_OF(int16_t, LANES) hvec;
typedef VECTOR_OF(uint8_t, 4 * LANES) bvec;
typedef VECTOR_OF(uint8_t, 16) byte_table;

#define BYTE_TABLE(...) ((byte_table)(VECTOR_OF(int8_t, 16)){ __VA_ARGS__ })

/* So that a register holds a byte for each output. */
#define PANEL_VECTORS 4
#define PANEL_WIDTH (LANES * PANEL_VECTORS)

/* Stops the compiler from holding in registers, across a loop, what the loop needs only once. */
#define KEEP_IN_MEMORY() __asm__ volatile("" ::: "memory")

/* Left alone, the compiler reorders a tile's sums until they no longer fit. */
#if defined(__x86_64__)
#define KEEP_IN_REGISTER(vector) __asm__ volatile("" : "+v"(vector))
#elif defined(__aarch64__)
#define KEEP_IN_REGISTER(vector) __asm__ volatile("" : "+w"(vector))
#else
#define KEEP_IN_REGISTER(vector) (void)(vector)
#endif

#define SIGN_BIT 0x80000000

/* Each family supplies these. */
static inline vec vec_fma(vec a, vec b, vec c);
static inline vec vec_from_f16(hvec halves);
static inline bvec bytes_look_up(byte_table table, bvec indices);
static inline ivec vec_load_i8(const void *bytes);
static inline uvec vec_load_u8(const void *bytes);
static inline uvec vec_load_u16(const void *halves);

/* From any address. */
#define vec_load(type, address)                                                                                        \
	({                                                                                                             \
		typedef __typeof__(type) __attribute__((aligned(1))) unaligned_;                                       \
		(type) * (const unaligned_ *)(address);                                                                \
	})

static inline vec vec_splat(float value)
{
	return value - (vec){ 0 }; /* unlike adding zero, this changes no value and so compiles to a bare broadcast */
}

/* vec_fma() for a microkernel. x86 can write the result over any operand, and given that choice GCC lets the sums
 * wander through the registers until they spill. */
static inline vec vec_accumulate(vec sum, vec a, vec b)
{
#if defined(__FMA__) || defined(__AVX512F__)
	__asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
	return sum;
#else
	return vec_fma(a, b, sum);
#endif
}

/* Stores without first reading the cache line. The locked instruction that ends a stage makes the store visible. */
static inline void vec_stream(vec *address, vec value)
{
#if defined(__AVX2__) || defined(__AVX512F__)
	__asm__("vmovntps %1, %0" : "=m"(*address) : "v"(value));
#else
	*address = value;
#endif
}

static inline vec vec_select(ivec mask, vec yes, vec no)
{
	return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

static inline vec vec_abs(vec x)
{
	return (vec)((uvec)x & ~SIGN_BIT);
}

/* In these three a NaN stays a NaN. */
static inline vec vec_at_least(vec x, float low)
{
	return vec_select(x < low, vec_splat(low), x);
}

static inline vec vec_at_most(vec x, float high)
{
	return vec_select(x > high, vec_splat(high), x);
}

static inline vec vec_clamp(vec x, float low, float high)
{
	return vec_at_least(vec_at_most(x, high), low);
}

/* The highest power comes first. */
TEMPLATE vec vec_polynomial(vec x, const float *coefficients, size_t n)
{
	vec sum = vec_splat(coefficients[0]);

	UNROLL
	for (size_t i = 1; i < n; i++)
		sum = vec_fma(sum, x, vec_splat(coefficients[i]));
	return sum;
}

/* e^x = 2^n * e^r with |r| <= ln(2) / 2, where seven terms of the series reach float precision. The result overflows to
 * infinity, but never falls below the normal range. */
static inline vec vec_exp(vec x)
{
	static const float series[] = { 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1 };
	const float ln2_high = 0x1.63p-1f, ln2_low = (float)(M_LN2 - 0x1.63p-1);
	const float rounder = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */

	x = vec_clamp(x, -87, 89);
	vec rounded = x * (float)M_LOG2E + rounder, n = rounded - rounder;
	vec r = x - n * ln2_high - n * ln2_low;

	return vec_polynomial(r, series, ARRAY_SIZE(series)) * (vec)(((uvec)rounded + 127) << 23);
}
