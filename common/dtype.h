/* Element types, and portable conversions between them. All rounding is to nearest, ties to even. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* The values are those of the protocol and of enum moe_dtype. */
enum dtype {
	DTYPE_NONE,
	DTYPE_F32,
	DTYPE_BF16,
	DTYPE_F16,
	DTYPE_I32,
	DTYPE_I64,
	DTYPE_F8_E4M3,
};

/* FP8 does not count as a float here, since its values mean nothing without a scale. */
static inline bool dtype_is_float(enum dtype dtype)
{
	return dtype == DTYPE_F32 || dtype == DTYPE_BF16 || dtype == DTYPE_F16;
}

static inline bool dtype_is_integer(enum dtype dtype)
{
	return dtype == DTYPE_I32 || dtype == DTYPE_I64;
}

/* Returns the size of one element in bytes, or 0 for a value outside the enum. */
size_t dtype_size(enum dtype dtype);

/* Names are spelled as in safetensors. dtype_from_name() ignores letter case, and returns DTYPE_NONE for an unknown
 * name. */
const char *dtype_name(enum dtype dtype);
enum dtype dtype_from_name(const char *name);

/* These convert n values between F32 and `dtype`, which is a float dtype or F8_E4M3. */
void dtype_to_f32(float *out, const void *in, enum dtype dtype, size_t n);
void dtype_from_f32(void *out, enum dtype dtype, const float *in, size_t n);

static inline uint32_t f32_bits(float value)
{
	uint32_t bits;

	memcpy(&bits, &value, sizeof bits);
	return bits;
}

static inline float f32_from_bits(uint32_t bits)
{
	float value;

	memcpy(&value, &bits, sizeof value);
	return value;
}

static inline float bf16_to_f32(uint16_t value)
{
	return f32_from_bits((uint32_t)value << 16);
}

static inline uint16_t f32_to_bf16(float value)
{
	uint32_t bits = f32_bits(value);

	if ((bits & 0x7fffffff) > 0x7f800000) /* rounding could carry a NaN into infinity */
		return (uint16_t)(bits >> 16 | 0x40);
	return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

float f16_to_f32(uint16_t value);
uint16_t f32_to_f16(float value);

/* E4M3 and E2M1 have no infinity, so a value that is too large saturates at these limits. */
#define E4M3_MAX 448.0f
#define E2M1_MAX 6.0f

float e4m3_to_f32(uint8_t code);
uint8_t f32_to_e4m3(float value);

/* Returns 2^(code - 127), or NaN for the code 255. */
float e8m0_to_f32(uint8_t code);
