/* Turns a chunk of packed weights into something that costs a tile at most two instructions a vector, in a buffer that
 * stays in the L1 cache. This works on whole registers of codes, and once for all rows. */
#pragma once

#include "kernels/cpu/simd/codes.h"

/* What a tile multiplies by. No conversion on the way rounds, so a weight gives the same bits in every form. */
enum form {
	FORM_F32,
	FORM_F16,
	FORM_BF16, /* two inputs to a word */
	FORM_I8,
	FORM_PAIRS, /* This is BF16 for rows of BF16, which one instruction multiplies a word at a time. */
};

/* A sum is promoted at the end of every group and of every chunk. So the order of additions depends on the weights
 * alone. */
#define CHUNK_INPUTS 128
#define CHUNK_BLOCKS (CHUNK_INPUTS / 16)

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

/* ---- Codes ---- */

/* A weight with an offset is no integer, and an 8-bit code less its zero needs nine bits. */
static inline enum form form_of(const struct packed *weights)
{
	if (weights->coding == CODING_FLOAT)
		return weights->dtype == DTYPE_BF16 ? FORM_BF16 : weights->dtype == DTYPE_F16 ? FORM_F16 : FORM_F32;
	if (weights->head.offsets || (weights->head.zeros && weights->coding == CODING_UINT8))
		return FORM_F32;
	return weights->coding == CODING_E4M3 ? FORM_F16 : FORM_I8;
}

/* Returns how many inputs of a chunk share each set of scales on the bench. */
static inline uint32_t chunk_block(const struct packed *weights)
{
	const uint32_t group = weights->group | CHUNK_INPUTS;

	return weights->group >= weights->inputs || weights->head.offsets ? CHUNK_INPUTS : group & -group;
}

/* Each register of the result has one input for all outputs. */
TEMPLATE void expand_run_as(enum coding coding, bvec *out, const char *lines)
{
	UNROLL
	for (int i = 0; i < 4; i++) {
		UNROLL
		for (int quad = 0; quad < RUN_QUADS; quad++)
			out[4 * quad + i] = decode_quad(coding, true, lines + i * sizeof *out, quad);
	}
}

TEMPLATE void expand_e4m3(bvec *out, const char *lines)
{
	typedef VECTOR_OF(int16_t, 2 * LANES) signed_words;
	typedef VECTOR_OF(uint16_t, 2 * LANES) unsigned_words;

	for (size_t input = 0; input < RUN_INPUTS; input += 2) {
		UNROLL
		for (size_t half = 0; half < 2; half++) {
			const unsigned_words words = vec_load(unsigned_words, lines + (input + half) * sizeof words);

			out[2 * input + half] = (bvec)((signed_words)(words << 8) >> 1 & E4M3_IN_F16);
			out[2 * input + half + 2] = (bvec)((signed_words)words >> 1 & E4M3_IN_F16);
		}
	}
}

/* Integers come out less their fixed zero, whether or not the matrix has that zero. */
TEMPLATE void expand_run(enum coding coding, bvec *restrict out, const char *restrict lines)
{
	switch (coding) {
#define EXPAND(coding)                                                                                                 \
	case coding:                                                                                                   \
		expand_run_as(coding, out, lines);                                                                     \
		break
		EXPAND(CODING_UINT2);
		EXPAND(CODING_UINT3);
		EXPAND(CODING_UINT4);
		EXPAND(CODING_UINT5);
		EXPAND(CODING_UINT6);
		EXPAND(CODING_UINT8);
		EXPAND(CODING_E2M1);
		EXPAND(CODING_NL4);
#undef EXPAND
	default:
		expand_e4m3(out, lines);
	}
}

/* Finishes the 16 inputs from `k` on, for a matrix whose groups have zeros or offsets of their own. */
TEMPLATE void apply_group(struct workbench *bench, const struct packed *weights, const char *head, size_t index,
			  size_t k)
{
	const int middle = 1 << (coding_bits(weights->coding) - 1);

	if (form_of(weights) == FORM_I8) {
		const bvec shift = (uint8_t)middle - vec_load(bvec, head + weights->head.zeros + index * LANES);

		for (size_t i = k; i < k + 16; i++)
			bench->bytes[i] += shift;
		return;
	}
	for (int v = 0; v < PANEL_VECTORS; v++) {
		const bool offsets = weights->head.offsets;
		const ivec shift = middle - (offsets ? (ivec){ 0 } : head_zero(weights, head, index + v));
		const vec scale = offsets ? head_scale(weights, head, index + v) : vec_splat(1);
		const vec offset = offsets ? head_offset(weights, head, index + v) : (vec){ 0 };

		for (size_t i = k; i < k + 16; i++) {
			const ivec codes = vec_load_i8((const char *)&bench->bytes[i] + v * LANES) + shift;

			bench->floats[i][v] = vec_fma(__builtin_convertvector(codes, vec), scale, offset);
		}
	}
}

/* Leaves the weights on the bench in their form_of(), with their scales unless those are applied already. */
static void expand_codes(struct workbench *restrict bench, const struct packed *restrict weights, struct run run,
			 size_t length)
{
	const size_t block = chunk_block(weights);
	vec(*scales)[PANEL_VECTORS] = bench->scales;

	for (size_t k = 0; k < length; k += RUN_INPUTS, run_advance(weights, &run)) {
		expand_run(weights->coding, bench->bytes + (weights->coding == CODING_E4M3 ? 2 * k : k), run.lines);
		for (int half = 0; half < 2; half++) {
			const size_t index = head_index(weights, &run, half, 0);

			if (weights->head.zeros || weights->head.offsets)
				apply_group(bench, weights, run.head, index, k + 16 * half);
			if (weights->head.offsets || (k + 16 * half) & (block - 1))
				continue;
			UNROLL
			for (int v = 0; v < PANEL_VECTORS; v++)
				(*scales)[v] = head_scale(weights, run.head, index + v);
			scales++;
		}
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
