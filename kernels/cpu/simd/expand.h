/* Turns a chunk of packed weights into something that costs a tile at most two instructions a vector, in a buffer that
 * stays in the L1 cache. This works on whole registers of codes, and once for all rows. */
#pragma once

#include "kernels/cpu/simd/vector.h"

/* What a tile multiplies by. No conversion on the way rounds, so a weight gives the same bits in every form. */
enum form {
	FORM_F32,
	FORM_F16,
	FORM_BF16, /* two inputs to a word */
	FORM_I8,
};

/* A sum is promoted at the end of every block and of every chunk. So the order of additions depends on the weights
 * alone. */
#define CHUNK_INPUTS 128
#define CHUNK_BLOCKS (CHUNK_INPUTS / 16)

/* Some whole blocks of a panel, or a part of one. */
struct extent {
	uint32_t first, length; /* in inputs */
	uint32_t block;		/* the inputs in each, of which the last may have fewer */
	uint32_t within;	/* the inputs of the block that came before */
	size_t head, lines;	/* offsets into the panel */
};

struct workbench {
	vec floats[CHUNK_INPUTS][PANEL_VECTORS];
	bvec bytes[2 * CHUNK_INPUTS];
	vec scales[CHUNK_BLOCKS][PANEL_VECTORS];
	float padded[GEMM_MAX_ROWS][CHUNK_INPUTS], *rows[GEMM_MAX_ROWS];
};

static inline size_t form_size(enum form form)
{
	return form == FORM_F32 ? 4 : form == FORM_I8 ? 1 : 2;
}

/* The weights of vector `v` for one input, from lines that are `width` vectors long. */
TEMPLATE vec load_weights(enum form form, int width, const char *lines, size_t input, int v)
{
	const char *at = lines + (input * width + v) * LANES * form_size(form);

	switch (form) {
	case FORM_F16:
		return vec_from_f16(vec_load(hvec, at));
	case FORM_BF16: {
		const uvec words = vec_load(uvec, lines + (input / 2 * width + v) * sizeof words);

		return input % 2 ? (vec)(words & 0xffff0000) : (vec)(words << 16);
	}
	case FORM_I8:
		return __builtin_convertvector(vec_load_i8(at), vec);
	default:
		return vec_load(vec, at);
	}
}

/* ---- Scales ---- */

/* An E4M3 code in the high byte, shifted right by one, is an F16 but for the copy of its sign and the bits below it.
 * Subnormals need that detour: as F32 they would be subnormal too, and count as zero. */
#define E4M3_IN_F16 ((int16_t)0xbf80)

TEMPLATE vec decode_scale(enum scale_type type, const char *head, int v)
{
	switch (type) {
	case SCALE_F16:
		return vec_from_f16(vec_load(hvec, head + v * sizeof(hvec)));
	case SCALE_BF16:
		return (vec)(vec_load_u16(head + v * sizeof(hvec)) << 16);
	case SCALE_E4M3: {
		ivec bits = vec_load_i8(head + v * LANES) << 7;
		ivec nan = (bits & 0x3f80) == 0x3f80;

		return (vec)((ivec)vec_from_f16(__builtin_convertvector(bits, hvec) & E4M3_IN_F16) | nan);
	}
	case SCALE_E8M0: {
		vec power = (vec)(vec_load_u8(head + v * LANES) << 23);

		return vec_fma(power, (vec){ 0 }, power); /* turns the last code from infinity into NaN */
	}
	default:
		return vec_load(vec, head + v * sizeof(vec));
	}
}

TEMPLATE void decode_scales_of(enum scale_type type, vec *out, const char *head)
{
	UNROLL
	for (int v = 0; v < PANEL_VECTORS; v++)
		out[v] = decode_scale(type, head, v);
}

/* One branch for the block, rather than one for each vector. */
TEMPLATE void decode_scales(enum scale_type type, vec *out, const char *head)
{
	if (type == SCALE_E8M0)
		decode_scales_of(SCALE_E8M0, out, head);
	else if (type == SCALE_E4M3)
		decode_scales_of(SCALE_E4M3, out, head);
	else if (type == SCALE_F16)
		decode_scales_of(SCALE_F16, out, head);
	else if (type == SCALE_BF16)
		decode_scales_of(SCALE_BF16, out, head);
	else
		decode_scales_of(SCALE_F32, out, head);
}

/* ---- Codes ---- */

static inline bool has_zeros(const struct packed *weights)
{
	return weights->head_size > weights->scales_size;
}

TEMPLATE bvec nibbles_to_bytes(enum packed_layout layout, uvec words, bvec zeros)
{
	const bvec codes = (bvec)(words & 0x0f0f0f0f);

	if (layout == PACKED_E2M1)
		return bytes_from_e2m1(codes);
	return codes - zeros;
}

/* Four registers hold four inputs, or a vector each if the words are of four bytes. */
TEMPLATE void expand_nibbles(enum packed_layout layout, const struct packed *weights, bvec *out, const char *head,
			     const char *lines, size_t inputs)
{
	const char *given = head + weights->scales_size;
	bvec zeros[4];

	UNROLL
	for (int i = 0; i < 4; i++) {
		if (layout == PACKED_E2M1 || !has_zeros(weights))
			zeros[i] = (bvec){ 0 } + 8;
		else if (weights->dot_group)
			zeros[i] = (bvec)(vec_load_u8(given + i * LANES) * 0x01010101);
		else
			zeros[i] = vec_load(bvec, given);
	}
	for (const bvec *end = out + inputs; out < end; out += STEP_INPUTS, lines += 4 * sizeof *out) {
		UNROLL
		for (int i = 0; i < 4; i++) {
			const uvec words = vec_load(uvec, lines + i * sizeof words);

			out[i] = nibbles_to_bytes(layout, words, zeros[i]);
			out[i + 4] = nibbles_to_bytes(layout, words >> 4, zeros[i]);
		}
	}
}

TEMPLATE void expand_uint8(bvec *out, const char *lines, size_t inputs)
{
	UNROLL
	for (size_t i = 0; i < inputs; i++)
		out[i] = vec_load(bvec, lines + i * sizeof *out) ^ INT8_MIN;
}

/* The difference needs nine bits, so it goes straight to F32. */
TEMPLATE void expand_uint8_with_zeros(vec (*out)[PANEL_VECTORS], const char *zeros, const char *lines, size_t inputs)
{
	for (size_t input = 0; input < inputs; input++, lines += PANEL_WIDTH) {
		UNROLL
		for (int v = 0; v < PANEL_VECTORS; v++)
			out[input][v] = __builtin_convertvector(
				(ivec)(vec_load_u8(lines + v * LANES) - vec_load_u8(zeros + v * LANES)), vec);
	}
}

TEMPLATE void expand_e4m3(bvec *out, const char *lines, size_t inputs)
{
	typedef VECTOR_OF(int16_t, 2 * LANES) signed_words;
	typedef VECTOR_OF(uint16_t, 2 * LANES) unsigned_words;

	for (size_t input = 0; input < inputs; input += 2) {
		UNROLL
		for (size_t half = 0; half < 2; half++) {
			const unsigned_words words = vec_load(unsigned_words, lines + (input + half) * sizeof words);

			out[2 * input + half] = (bvec)((signed_words)(words << 8) >> 1 & E4M3_IN_F16);
			out[2 * input + half + 2] = (bvec)((signed_words)words >> 1 & E4M3_IN_F16);
		}
	}
}

static enum form form_of(const struct packed *weights)
{
	static const enum form forms[] = {
		[PACKED_F32] = FORM_F32,  [PACKED_F16] = FORM_F16,  [PACKED_BF16] = FORM_BF16, [PACKED_E4M3] = FORM_F16,
		[PACKED_UINT8] = FORM_I8, [PACKED_UINT4] = FORM_I8, [PACKED_E2M1] = FORM_I8,
	};

	return weights->layout == PACKED_UINT8 && has_zeros(weights) ? FORM_F32 : forms[weights->layout];
}

/* Leaves the scales on the bench, and the weights in their form_of(). */
static void expand_codes(struct workbench *restrict bench, const struct packed *weights, const char *panel,
			 const struct extent *extent)
{
	const char *head = panel + extent->head, *lines = panel + extent->lines;
	const enum packed_layout layout = weights->layout;

	for (size_t k = 0, block = 0; k < extent->length; k += extent->block, block++) {
		const size_t inputs = MIN(extent->block, ROUND_UP(extent->length, STEP_INPUTS) - k);

		decode_scales(weights->scale_type, bench->scales[block], head);
		if (layout == PACKED_UINT4)
			expand_nibbles(PACKED_UINT4, weights, bench->bytes + k, head, lines, inputs);
		else if (layout == PACKED_E2M1)
			expand_nibbles(PACKED_E2M1, weights, bench->bytes + k, head, lines, inputs);
		else if (layout == PACKED_E4M3)
			expand_e4m3(bench->bytes + 2 * k, lines, inputs);
		else if (has_zeros(weights))
			expand_uint8_with_zeros(bench->floats + k, head + weights->scales_size, lines, inputs);
		else
			expand_uint8(bench->bytes + k, lines, inputs);
		head += weights->block_size;
		lines += weights->block_size;
	}
}

/* ---- On to F32, for many rows ---- */

TEMPLATE void widen_as(enum form form, int width, vec *restrict out, const char *lines, size_t inputs)
{
	for (const vec *end = out + inputs * width; out < end; lines += 2 * form_size(form) * width * LANES) {
		UNROLL
		for (int i = 0; i < 2 * width; i++)
			*out++ = load_weights(form, width, lines, i / width, i % width);
	}
}

static void widen(enum form form, bool narrow, vec *out, const char *lines, size_t inputs)
{
	if (form == FORM_I8)
		widen_as(FORM_I8, PANEL_VECTORS, out, lines, inputs);
	else if (form == FORM_F16)
		narrow ? widen_as(FORM_F16, 1, out, lines, inputs)
		       : widen_as(FORM_F16, PANEL_VECTORS, out, lines, inputs);
	else
		narrow ? widen_as(FORM_BF16, 1, out, lines, inputs)
		       : widen_as(FORM_BF16, PANEL_VECTORS, out, lines, inputs);
}
