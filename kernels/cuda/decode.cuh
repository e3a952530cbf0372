/* From quantized tiles to the BF16 fragments that the tensor cores take; pack.h draws what is read here. Every code,
 * less its zero, is exact in BF16. So is an E2M1 code times a scale of one byte, which is therefore folded in here.
 * Other scales are left to the GEMM, which applies them to F32 sums. */
#pragma once

#include "kernels/cuda/device.cuh"

constexpr uint32_t BOTH_HALVES = 0x00010001;
constexpr uint32_t BF16_SIGNS = 0x8000 * BOTH_HALVES;

/* 2 to the power of EXPONENT, in both halves. */
template <int EXPONENT>
constexpr uint32_t BF16_POWER = ((127 + EXPONENT) << 7) * BOTH_HALVES;

DEVICE uint32_t add_pairs(uint32_t a, uint32_t b)
{
	return fma_bf16x2(a, BF16_POWER<0>, b);
}

/* Floats are shifted so that their exponent and fraction end where BF16's do, and then multiplied to correct the bias,
 * which gets subnormals right too. */
template <int BIAS>
DEVICE uint32_t rebias(uint32_t pair)
{
	return fma_bf16x2(pair, BF16_POWER<127 - BIAS>, BF16_SIGNS);
}

/* Each of these decodes field i of both halves of a word. */
DEVICE uint32_t e4m3_pair(uint32_t word, uint32_t i)
{
	const uint32_t high = word << (8 - 8 * i);

	return rebias<7>((high & BF16_SIGNS) | (high >> 4 & 0x07f0 * BOTH_HALVES));
}

DEVICE uint32_t e2m1_pair(uint32_t word, uint32_t i)
{
	const uint32_t shift = i % 2 * 4, codes = word >> i / 2 * 8 & (0xf * BOTH_HALVES << shift);

	/* One multiplication makes two copies: one with its sign in place, and one with the rest. */
	return rebias<1>(codes * ((1 << 12 | 1 << 6) >> shift) & 0x81c0 * BOTH_HALVES);
}

/* 128 more than the code: from 128 to 256, BF16 counts in ones. */
DEVICE uint32_t uint4_pair(uint32_t word, uint32_t i)
{
	return (word >> 4 * i & 0xf * BOTH_HALVES) | BF16_POWER<7>;
}

/* 128 less than the code. Seven bits are counted from 128, and the eighth chooses between -256 and -128. */
DEVICE uint32_t uint8_pair(uint32_t word, uint32_t i)
{
	const uint32_t codes = word >> 8 * i;

	return add_pairs((codes & 0x7f * BOTH_HALVES) | BF16_POWER<7>,
			 (codes & 0x80 * BOTH_HALVES) ^ (BF16_POWER<8> | BF16_SIGNS));
}

/* What to add to uint4_pair() or uint8_pair() in a row with this zero. */
template <enum layout LAYOUT>
DEVICE uint32_t offset_for(uint32_t zero)
{
	if constexpr (LAYOUT == LAYOUT_UINT4)
		return zero * BOTH_HALVES | BF16_POWER<7> | BF16_SIGNS;
	else
		return uint8_pair(zero * BOTH_HALVES, 0) ^ BF16_SIGNS;
}

/* A lane's share of 16 rows: 16 bytes of codes, and for its upper and lower row an integer's offset or E2M1's factor.
 */
struct Codes {
	uint4 words;
	uint32_t of_row[2];
};

/* `step` counts fragments along the tile. */
template <enum layout LAYOUT>
DEVICE void decode(uint32_t (&fragment)[4], const Codes &codes, uint32_t step)
{
	const uint32_t words[] = { codes.words.x, codes.words.y, codes.words.z, codes.words.w };

#pragma unroll
	for (uint32_t r = 0; r < 4; r++) {
		const uint32_t row = r % 2;

		if constexpr (LAYOUT == LAYOUT_E4M3)
			fragment[r] = e4m3_pair(words[step % 2 * 2 + row], r / 2);
		else if constexpr (LAYOUT == LAYOUT_UINT8)
			fragment[r] = add_pairs(uint8_pair(words[step % 2 * 2 + row], r / 2), codes.of_row[row]);
		else if constexpr (LAYOUT == LAYOUT_UINT4)
			fragment[r] = add_pairs(uint4_pair(words[step], r), codes.of_row[row]);
		else
			fragment[r] = fma_bf16x2(e2m1_pair(words[step], r), codes.of_row[row], BF16_SIGNS);
	}
}

DEVICE uint32_t record_bytes(const scale_format &format)
{
	return PACK_TILE * (format.size + format.has_zeros);
}

DEVICE float2 widen_pair(uint32_t bits, enum dtype dtype)
{
	return { widen(bits, dtype), widen(bits >> 16, dtype) };
}

DEVICE float widen_e8m0(uint32_t code)
{
	return __uint_as_float(larger(code << 23, __float_as_uint(0x1p-127F)));
}

/* Like the weights' decoders, those of 8-bit scales know no NaN: the loader moves it to the outer scale. */
template <enum scale_type TYPE>
DEVICE float2 load_scale_pair(const uint8_t *record, uint32_t pair)
{
	if constexpr (TYPE == SCALE_F32)
		return ((const float2 *)record)[pair];
	if constexpr (TYPE == SCALE_F16 || TYPE == SCALE_BF16)
		return widen_pair(((const uint32_t *)record)[pair], TYPE == SCALE_F16 ? DTYPE_F16 : DTYPE_BF16);

	const uint32_t bits = ((const uint16_t *)record)[pair];

	if constexpr (TYPE == SCALE_E8M0)
		return { widen_e8m0(bits & 0xff), widen_e8m0(bits >> 8) };
	return widen_pair(e4m3_pair(bits | bits << 8, 0), DTYPE_BF16);
}

template <enum scale_type TYPE, uint32_t BANDS>
DEVICE void load_scales_as(float2 (&scales)[BANDS], const uint8_t *record, uint32_t first_pair)
{
#pragma unroll
	for (uint32_t i = 0; i < BANDS; i++)
		scales[i] = load_scale_pair<TYPE>(record, first_pair + 8 * i);
}

/* Those of a lane's upper and lower row, in each of consecutive bands. */
template <uint32_t BANDS>
DEVICE void load_scales(float2 (&scales)[BANDS], const scale_format &format, const uint8_t *record, uint32_t first_pair)
{
	if (format.size == 1) {
		if (format.type == SCALE_E4M3)
			load_scales_as<SCALE_E4M3>(scales, record, first_pair);
		else
			load_scales_as<SCALE_E8M0>(scales, record, first_pair);
	} else if (format.type == SCALE_BF16) {
		load_scales_as<SCALE_BF16>(scales, record, first_pair);
	} else if (format.type == SCALE_F16) {
		load_scales_as<SCALE_F16>(scales, record, first_pair);
	} else {
		load_scales_as<SCALE_F32>(scales, record, first_pair);
	}
}

template <enum layout LAYOUT>
DEVICE void load_offsets(Codes &codes, const scale_format &format, const uint8_t *record, uint32_t pair)
{
	const uint32_t zeros = ((const uint16_t *)(record + PACK_TILE * format.size))[pair];

	codes.of_row[0] = offset_for<LAYOUT>(zeros & 0xff);
	codes.of_row[1] = offset_for<LAYOUT>(zeros >> 8);
}

DEVICE void load_factors(Codes &codes, const scale_format &format, const uint8_t *record, uint32_t pair)
{
	const float2 scales = format.type == SCALE_E4M3 ? load_scale_pair<SCALE_E4M3>(record, pair)
							: load_scale_pair<SCALE_E8M0>(record, pair);

	codes.of_row[0] = (__float_as_uint(scales.x) >> 16) * BOTH_HALVES;
	codes.of_row[1] = (__float_as_uint(scales.y) >> 16) * BOTH_HALVES;
}
