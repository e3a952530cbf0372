#include "common/dtype.h"

#include <math.h>
#include <strings.h>

#include "common/util.h"

static const struct {
	const char *name;
	size_t size;
} dtypes[] = {
	[DTYPE_NONE] = { "none", 0 },	    [DTYPE_F32] = { "F32", 4 }, [DTYPE_BF16] = { "BF16", 2 },
	[DTYPE_F16] = { "F16", 2 },	    [DTYPE_I32] = { "I32", 4 }, [DTYPE_I64] = { "I64", 8 },
	[DTYPE_F8_E4M3] = { "F8_E4M3", 1 },
};

size_t dtype_size(enum dtype dtype)
{
	return (size_t)dtype < ARRAY_SIZE(dtypes) ? dtypes[dtype].size : 0;
}

const char *dtype_name(enum dtype dtype)
{
	return (size_t)dtype < ARRAY_SIZE(dtypes) ? dtypes[dtype].name : "unknown";
}

enum dtype dtype_from_name(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(dtypes); i++)
		if (strcasecmp(name, dtypes[i].name) == 0)
			return (enum dtype)i;
	return DTYPE_NONE;
}

/* F16 has 13 fewer fraction bits than F32, and an exponent bias that is smaller by 112. */
#define F16_SHIFT 13
#define F16_REBIAS (112u << 23)

inline float f16_to_f32(uint16_t value)
{
	uint32_t sign = (uint32_t)(value & 0x8000) << 16, magnitude = value & 0x7fff;

	if (magnitude >= 0x7c00) /* infinity or NaN */
		return f32_from_bits(sign | 0x7f800000 | magnitude << F16_SHIFT);
	if (magnitude < 0x0400) /* subnormal: a count of 2^-24 */
		return f32_from_bits(sign | f32_bits((float)magnitude * 0x1p-24f));
	return f32_from_bits(sign | ((magnitude << F16_SHIFT) + F16_REBIAS));
}

inline uint16_t f32_to_f16(float value)
{
	uint32_t sign = f32_bits(value) >> 16 & 0x8000, magnitude = f32_bits(value) & 0x7fffffff;

	if (magnitude > 0x7f800000)
		return (uint16_t)(sign | 0x7e00);
	if (magnitude >= f32_bits(0x1p16f))
		return (uint16_t)(sign | 0x7c00);
	if (magnitude < f32_bits(0x1p-14f)) /* floats near 0.5 are 2^-24 apart, so this sum does the rounding */
		return (uint16_t)(sign | (f32_bits(f32_from_bits(magnitude) + 0.5f) - f32_bits(0.5f)));
	return (uint16_t)(sign | (magnitude - F16_REBIAS + 0xfff + (magnitude >> F16_SHIFT & 1)) >> F16_SHIFT);
}

/* E4M3 has 20 fewer fraction bits than F32, and an exponent bias that is smaller by 120. */
#define E4M3_SHIFT 20
#define E4M3_REBIAS (120u << 23)

inline float e4m3_to_f32(uint8_t code)
{
	uint32_t sign = (uint32_t)(code & 0x80) << 24, magnitude = code & 0x7f;

	if (magnitude == 0x7f)
		return NAN;
	if (magnitude < 0x08) /* subnormal: a count of 2^-9 */
		return f32_from_bits(sign | f32_bits((float)magnitude * 0x1p-9f));
	return f32_from_bits(sign | ((magnitude << E4M3_SHIFT) + E4M3_REBIAS));
}

inline uint8_t f32_to_e4m3(float value)
{
	uint32_t sign = f32_bits(value) >> 24 & 0x80, magnitude = f32_bits(value) & 0x7fffffff;

	if (magnitude > 0x7f800000)
		return (uint8_t)(sign | 0x7f);
	if (magnitude >= f32_bits(E4M3_MAX))
		return (uint8_t)(sign | 0x7e);
	if (magnitude < f32_bits(0x1p-6f)) /* floats near 2^14 are 2^-9 apart */
		return (uint8_t)(sign | (f32_bits(f32_from_bits(magnitude) + 0x1p14f) - f32_bits(0x1p14f)));
	return (uint8_t)(sign | (magnitude - E4M3_REBIAS + 0x7ffff + (magnitude >> E4M3_SHIFT & 1)) >> E4M3_SHIFT);
}

float e8m0_to_f32(uint8_t code)
{
	return code == 0 ? 0x1p-127f : code == 255 ? NAN : f32_from_bits((uint32_t)code << 23);
}

void dtype_to_f32(float *out, const void *in, enum dtype dtype, size_t n)
{
	const uint16_t *halves = in;

	if (dtype == DTYPE_F32)
		memcpy(out, in, n * sizeof *out);
	else if (dtype == DTYPE_BF16)
		for (size_t i = 0; i < n; i++)
			out[i] = bf16_to_f32(halves[i]);
	else if (dtype == DTYPE_F8_E4M3)
		for (size_t i = 0; i < n; i++)
			out[i] = e4m3_to_f32(((const uint8_t *)in)[i]);
	else
		for (size_t i = 0; i < n; i++)
			out[i] = f16_to_f32(halves[i]);
}

void dtype_from_f32(void *out, enum dtype dtype, const float *in, size_t n)
{
	uint16_t *halves = out;

	if (dtype == DTYPE_F32)
		memcpy(out, in, n * sizeof *in);
	else if (dtype == DTYPE_BF16)
		for (size_t i = 0; i < n; i++)
			halves[i] = f32_to_bf16(in[i]);
	else if (dtype == DTYPE_F8_E4M3)
		for (size_t i = 0; i < n; i++)
			((uint8_t *)out)[i] = f32_to_e4m3(in[i]);
	else
		for (size_t i = 0; i < n; i++)
			halves[i] = f32_to_f16(in[i]);
}
