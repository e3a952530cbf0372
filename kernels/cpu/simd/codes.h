/* Decodes a quantized panel into registers: its runs of codes, and the numbers in its heads. packed.h draws both. */
#pragma once

#include "kernels/cpu/simd/vector.h"

/* ---- Runs ---- */

/* A place in a panel of codes. */
struct run {
	const char *head, *lines;
	uint32_t within; /* The block has so many inputs before this run. */
};

static inline struct run run_at(const struct packed *weights, const char *panel, uint32_t input)
{
	const char *head = panel + input / weights->block * weights->block_size;
	const uint32_t within = input % weights->block;

	return (struct run){ head, head + weights->head.size + packed_lines_size(weights, within), within };
}

TEMPLATE void run_advance(const struct packed *weights, struct run *run)
{
	run->lines += RUN_INPUTS / 8 * coding_bits(weights->coding) * PANEL_WIDTH;
	run->within += RUN_INPUTS;
	if (run->within == weights->block)
		*run = (struct run){ run->lines, run->lines + weights->head.size, 0 };
}

/* ---- Codes ---- */

#define E2M1_DOUBLED 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12

/* Returns the bits that a weight needs once it is decoded to a byte. */
TEMPLATE int decoded_bits(enum coding coding)
{
	return coding == CODING_NL4 ? 8 : coding == CODING_E2M1 ? 5 : (int)coding_bits(coding);
}

/* Returns a field of a plane, moved up to bit `to` of each byte. */
TEMPLATE uvec plane_field(const char *plane, int bits, int quad, int to)
{
	const uvec words = vec_load(uvec, plane + quad * bits / 8 * PANEL_VECTORS * sizeof words);
	const int from = quad * bits % 8;

	return (from > to ? words >> (from - to) : words << (to - from)) & (((1u << bits) - 1) << to) * 0x01010101;
}

/* Decodes one quad of a run. Its lines are PANEL_VECTORS registers long, and `lines` points to one register of the
 * first. The bytes are the weights themselves if `is_signed`, and otherwise exceed them by half of their range. */
TEMPLATE bvec decode_quad(enum coding coding, bool is_signed, const char *lines, int quad)
{
	const int bits = (int)coding_bits(coding), low = (int)coding_low_bits(coding);
	const uint8_t middle = 1 << (decoded_bits(coding) - 1);
	uvec codes = plane_field(lines, low, quad, 0);

	if (bits > low)
		codes |= plane_field(lines + low * PANEL_VECTORS * sizeof codes, bits - low, quad, low);
	if (coding_is_uint(coding))
		return (bvec)codes - (uint8_t)(is_signed ? middle : 0);

	const byte_table values = coding == CODING_NL4 ? BYTE_TABLE(NL4_VALUES) : BYTE_TABLE(E2M1_DOUBLED);
	return bytes_look_up(values + (uint8_t)(is_signed ? 0 : middle), (bvec)codes);
}

/* ---- Heads ---- */

/* An E4M3 code in the high byte, shifted right by one, is an F16 but for the copy of its sign and the bits below it.
 * Subnormals need that detour: as F32 they would be subnormal too, and count as zero. */
#define E4M3_IN_F16 ((int16_t)0xbf80)

/* Decodes vector number `v` of an array. */
TEMPLATE vec decode_scale(enum scale_type type, const char *array, size_t v)
{
	switch (type) {
	case SCALE_F16:
		return vec_from_f16(vec_load(hvec, array + v * sizeof(hvec)));
	case SCALE_BF16:
		return (vec)(vec_load_u16(array + v * sizeof(hvec)) << 16);
	case SCALE_E4M3: {
		ivec bits = vec_load_i8(array + v * LANES) << 7;
		ivec nan = (bits & 0x3f80) == 0x3f80;

		return (vec)((ivec)vec_from_f16(__builtin_convertvector(bits, hvec) & E4M3_IN_F16) | nan);
	}
	case SCALE_E8M0: {
		vec power = (vec)(vec_load_u8(array + v * LANES) << 23);

		return vec_fma(power, (vec){ 0 }, power); /* turns the last code from infinity into NaN */
	}
	default:
		return vec_load(vec, array + v * sizeof(vec));
	}
}

/* The functions below take the number of a vector in a head's arrays. This gives it for vector `v` of the group that
 * covers one half of a run. */
TEMPLATE size_t head_index(const struct packed *weights, const struct run *run, int half, int v)
{
	const size_t group = weights->group == 16	       ? run->within / 16 + half
			     : weights->head.scale_multipliers ? run->within / 32
							       : 0;

	return group * PANEL_VECTORS + v;
}

/* The product is exact in F32. */
TEMPLATE vec multiplied_f16(const char *values, const char *multipliers, size_t index)
{
	return decode_scale(SCALE_F16, values, index % PANEL_VECTORS) *
	       __builtin_convertvector(vec_load_i8(multipliers + index * LANES), vec);
}

TEMPLATE vec head_scale(const struct packed *weights, const char *head, size_t index)
{
	if (weights->head.scale_multipliers)
		return multiplied_f16(head, head + weights->head.scale_multipliers, index);
	return decode_scale(weights->scale_type, head, index);
}

TEMPLATE vec head_offset(const struct packed *weights, const char *head, size_t index)
{
	if (weights->head.offset_multipliers)
		return multiplied_f16(head + weights->head.offsets, head + weights->head.offset_multipliers, index);
	return decode_scale(SCALE_F16, head + weights->head.offsets, index);
}

TEMPLATE ivec head_zero(const struct packed *weights, const char *head, size_t index)
{
	return (ivec)vec_load_u8(head + weights->head.zeros + index * LANES);
}
