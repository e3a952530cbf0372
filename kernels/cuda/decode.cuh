/* From quantized tiles to the BF16 fragments that the tensor cores take; pack.h draws what is read here. Every code,
 * less its zero, is exact in BF16. So is an E2M1 code times a scale of one byte, which can therefore be folded in. */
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

DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b)
{
	return fma_bf16x2(a, b, BF16_SIGNS);
}

/* Floats are moved so that their exponent and fraction end where BF16's do, and then multiplied to correct the bias,
 * which gets subnormals right too. This and the integers' decoders take field i of both halves of a word. */
DEVICE uint32_t e4m3_pair(uint32_t word, uint32_t i)
{
	const uint32_t high = word << (8 - 8 * i);

	return multiply_pairs((high & BF16_SIGNS) | (high >> 4 & 0x07f0 * BOTH_HALVES), BF16_POWER<127 - 7>);
}

/* Returns pair i of eight, whose bias is yet to be corrected. */
DEVICE uint32_t e2m1_pair(const uint2 &words, uint32_t i)
{
	const uint32_t word = i < E2M1_PAIRS_IN_WORD	   ? words.x
			      : i < 2 * E2M1_PAIRS_IN_WORD ? words.y
							   : select_bits(E2M1_SPARE_BITS, words.x, words.y);

	return __funnelshift_r(word, word, E2M1_ROTATION(i)) & E2M1_MASK;
}

/* 128 more than the code: from 128 to 256, BF16 counts in ones. */
DEVICE uint32_t uint4_pair(uint32_t word, uint32_t i)
{
	return select_bits(0xf * BOTH_HALVES, word >> 4 * i, BF16_POWER<7>);
}

/* 128 less than the code. Seven bits are counted from 128, and the eighth chooses between -256 and -128. */
DEVICE uint32_t uint8_pair(uint32_t word, uint32_t i)
{
	const uint32_t codes = word >> 8 * i;

	return add_pairs(select_bits(0x7f * BOTH_HALVES, codes, BF16_POWER<7>),
			 (codes & 0x80 * BOTH_HALVES) ^ (BF16_POWER<8> | BF16_SIGNS));
}

/* Turns a zero in each half of a word into what to add to uint4_pair() or uint8_pair(). */
template <enum layout LAYOUT>
DEVICE uint32_t offsets_for(uint32_t zeros)
{
	if constexpr (LAYOUT == LAYOUT_UINT4)
		return zeros | BF16_POWER<7> | BF16_SIGNS;
	else
		return uint8_pair(zeros, 0) ^ BF16_SIGNS;
}

/* Decodes one of the two steps that a lane loads at a time. The halves of `of_rows` are for its upper and lower row,
 * and hold an integer's offset or E2M1's factor. */
template <enum layout LAYOUT>
DEVICE void decode(uint32_t (&fragment)[4], const uint4 &codes, uint32_t of_rows, uint32_t step)
{
#pragma unroll
	for (uint32_t r = 0; r < 4; r++) {
		const uint32_t word = step ? (r % 2 ? codes.w : codes.z) : (r % 2 ? codes.y : codes.x);

		if constexpr (LAYOUT == LAYOUT_E4M3)
			fragment[r] = e4m3_pair(word, r / 2);
		else
			fragment[r] = add_pairs(uint8_pair(word, r / 2), in_both_halves(of_rows, r % 2));
	}
}

template <enum layout LAYOUT>
DEVICE void decode(uint32_t (&fragment)[4], const uint2 &codes, uint32_t of_rows, uint32_t step)
{
#pragma unroll
	for (uint32_t r = 0; r < 4; r++) {
		if constexpr (LAYOUT == LAYOUT_UINT4)
			fragment[r] =
				add_pairs(uint4_pair(step ? codes.y : codes.x, r), in_both_halves(of_rows, r % 2));
		else
			fragment[r] = multiply_pairs(e2m1_pair(codes, 4 * step + r), in_both_halves(of_rows, r % 2));
	}
}

/* Returns the bytes of a lane's upper and lower row, each in a half of the word. */
DEVICE uint32_t load_byte_pair(const uint8_t *bytes, uint32_t pair)
{
	return __byte_perm(((const uint16_t *)bytes)[pair], 0, 0x4140);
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
DEVICE void load_scales_as(float2 (&scales)[BANDS], const uint8_t *record, uint32_t first_pair, uint32_t band_pairs)
{
#pragma unroll
	for (uint32_t i = 0; i < BANDS; i++)
		scales[i] = load_scale_pair<TYPE>(record, first_pair + band_pairs * i);
}

/* Those of a lane's upper and lower row, in each of consecutive bands, which are `band_pairs` apart. */
template <uint32_t BANDS>
DEVICE void load_scales(float2 (&scales)[BANDS], const scale_format &format, const uint8_t *record, uint32_t first_pair,
			uint32_t band_pairs)
{
	if (format.size == 1) {
		if (format.type == SCALE_E4M3)
			load_scales_as<SCALE_E4M3>(scales, record, first_pair, band_pairs);
		else
			load_scales_as<SCALE_E8M0>(scales, record, first_pair, band_pairs);
	} else if (format.type == SCALE_BF16) {
		load_scales_as<SCALE_BF16>(scales, record, first_pair, band_pairs);
	} else if (format.type == SCALE_F16) {
		load_scales_as<SCALE_F16>(scales, record, first_pair, band_pairs);
	} else {
		load_scales_as<SCALE_F32>(scales, record, first_pair, band_pairs);
	}
}
