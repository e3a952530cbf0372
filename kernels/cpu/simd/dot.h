/* The GEMM for a matrix that takes its input as bytes.
 *
 * A slice of weights, one run long and a vector or two wide, is decoded into registers and stays there while all rows
 * pass. A group's products are added up exactly, as integers, and only then meet the two scales. So every instruction
 * set gives the same bits. Where the instruction wants unsigned weights they stay unsigned, and their zero point is
 * applied once for the group, through the sum of its inputs.
 *
 * A family's file defines these, includes this, and supplies the functions that are declared below:
 *
 *     DOT_GEMM		the name of the function
 *     DOT_VECTORS	the width of a slice
 *     DOT_ROWS		how many rows are multiplied at once, to hide the instruction's latency
 *     DOT_SIGNED_BITS	weights of this many bits or more are given to dot_add() as signed
 *     DOT_NARROW	whether dot_add() has 16-bit sums, and so needs to be told the weights' bits
 *     DOT_TWO_ROWS	is defined if there is a dot_two_rows()
 */
#pragma once

#include <stdlib.h>

#include "kernels/cpu/simd/codes.h"
#include "kernels/cpu/simd/panel.h"

/* Adds to each lane the products of its four weights and four inputs. `quad` counts the calls for this sum, of which
 * there are `quads`. Only `total` has a value before the first call and after the last. */
struct dot_sum {
	ivec total, narrow;
};
TEMPLATE void dot_add(struct dot_sum *sum, bvec weights, bvec inputs, int bits, int quad, int quads);

/* Returns how many sums of two products fit in 16 bits. */
TEMPLATE int narrow_quads(int bits)
{
	return bits >= DOT_SIGNED_BITS ? 1 : INT16_MAX / (2 * INT8_MAX << bits);
}

#ifdef DOT_TWO_ROWS
/* Does all of the dot_add() calls for one vector of two rows. */
TEMPLATE void dot_two_rows(ivec *first, ivec *second, const bvec *weights, const int8_t *first_inputs,
			   const int8_t *second_inputs, int quads);
#endif

/* What a group has besides its scale. */
enum term {
	TERM_FIXED_ZERO,
	TERM_ZEROS,
	TERM_OFFSETS,
};

/* What is constant in one instance of the kernel. */
struct dot_kind {
	int bits;   /* A decoded weight has at most so many. */
	int groups; /* A run has one group or two. */
	enum term term;
};

struct slice {
	bvec quads[DOT_VECTORS][RUN_QUADS];
	vec scales[2][DOT_VECTORS], offsets[2][DOT_VECTORS];
	ivec zeros[2][DOT_VECTORS];
	ivec zero_shift; /* The fixed zero is 1 shifted by this. */
};

/* Narrow kinds are told apart only as far as it changes how many products fit in 16 bits. */
TEMPLATE int kind_bits(enum coding coding)
{
	return DOT_NARROW ? MAX(decoded_bits(coding), 4) : 8;
}

TEMPLATE bool is_signed(struct dot_kind kind)
{
	return kind.term != TERM_OFFSETS && kind.bits >= DOT_SIGNED_BITS;
}

/* ---- Decoding a slice ---- */

/* Does nothing unless the matrix has this coding, and generates no code unless this kind can have it. */
TEMPLATE bool decode_if(enum coding coding, struct dot_kind kind, const struct packed *weights, const char *lines,
			struct slice *slice)
{
	if (kind_bits(coding) != kind.bits || weights->coding != coding)
		return false;
	UNROLL
	for (int v = 0; v < DOT_VECTORS; v++) {
		UNROLL
		for (int quad = 0; quad < RUN_QUADS; quad++)
			slice->quads[v][quad] = decode_quad(coding, is_signed(kind), lines + v * sizeof(bvec), quad);
	}
	slice->zero_shift = (ivec){ 0 } + (decoded_bits(coding) - 1);
	return true;
}

TEMPLATE void decode_codes(struct dot_kind kind, const struct packed *weights, const char *lines, struct slice *slice)
{
	const bool fixed = kind.term == TERM_FIXED_ZERO, zeros = kind.term == TERM_ZEROS;

#define DECODE(coding) decode_if(coding, kind, weights, lines, slice)
	if (!(DECODE(CODING_UINT4) || (kind.term != TERM_OFFSETS && DECODE(CODING_UINT8)) ||
	      (!zeros && (DECODE(CODING_UINT5) || DECODE(CODING_UINT2))) ||
	      (fixed && (DECODE(CODING_UINT6) || DECODE(CODING_E2M1) || DECODE(CODING_NL4) || DECODE(CODING_UINT3)))))
		__builtin_unreachable();
#undef DECODE
}

TEMPLATE void decode_slice(struct dot_kind kind, const struct packed *weights, const struct run *run, int first,
			   struct slice *slice)
{
	UNROLL
	for (int g = 0; g < kind.groups; g++) {
		UNROLL
		for (int v = 0; v < DOT_VECTORS; v++) {
			const size_t index = head_index(weights, run, g, first + v);

			slice->scales[g][v] = head_scale(weights, run->head, index);
			if (kind.term == TERM_OFFSETS)
				slice->offsets[g][v] = head_offset(weights, run->head, index);
			if (kind.term == TERM_ZEROS)
				slice->zeros[g][v] = head_zero(weights, run->head, index) -
						     (is_signed(kind) << (coding_bits(weights->coding) - 1));
		}
	}
	decode_codes(kind, weights, run->lines + first * sizeof(bvec), slice);
}

/* ---- Multiplying it ---- */

TEMPLATE size_t byte_group_size(struct dot_kind kind)
{
	return sizeof(struct byte_group) + RUN_INPUTS / kind.groups;
}

/* A few rows' groups for one run, and their sums of products with the slice. */
struct dot_tile {
	const struct byte_group *groups[DOT_ROWS][2];
	struct dot_sum sums[DOT_ROWS][2][DOT_VECTORS];
};

#define FOR_EACH_SUM(rows, kind)                                                                                       \
	UNROLL for (int i = 0; i < (rows); i++) UNROLL for (int g = 0; g < (kind).groups; g++)                         \
		UNROLL for (int v = 0; v < DOT_VECTORS; v++)

TEMPLATE ivec zero_term(struct dot_kind kind, const struct slice *slice, const struct byte_group *group, int g, int v)
{
	const uvec negated_sum = (uvec){ 0 } + (uint32_t)group->negated_sum;

	if (kind.term == TERM_ZEROS)
		return (ivec)negated_sum * slice->zeros[g][v];
	if (kind.term == TERM_FIXED_ZERO && !is_signed(kind))
		return (ivec)(negated_sum << slice->zero_shift);
	return (ivec){ 0 };
}

TEMPLATE void add_products(struct dot_kind kind, int rows, const struct slice *slice, struct dot_tile *tile)
{
	const int quads = RUN_QUADS / kind.groups;

#ifdef DOT_TWO_ROWS
	if (rows % 2 == 0) {
		FOR_EACH_SUM (rows / 2, kind)
			dot_two_rows(&tile->sums[2 * i][g][v].total, &tile->sums[2 * i + 1][g][v].total,
				     slice->quads[v] + g * quads, tile->groups[2 * i][g]->codes,
				     tile->groups[2 * i + 1][g]->codes, quads);
		return;
	}
#endif
	UNROLL
	for (int quad = 0; quad < quads; quad++) {
		FOR_EACH_SUM (rows, kind) {
			const ivec inputs = (ivec){ 0 } + vec_load(int32_t, tile->groups[i][g]->codes + 4 * quad);

			dot_add(&tile->sums[i][g][v], slice->quads[v][g * quads + quad], (bvec)inputs, kind.bits, quad,
				quads);
		}
	}
}

/* `at` is the offset of the run in a row of bytes, and `first` the number of the slice's first vector. */
TEMPLATE void multiply_rows(struct dot_kind kind, int rows, const struct slice *slice, float *const *in, size_t at,
			    struct strip *sums, int first)
{
	struct dot_tile tile;
	vec totals[DOT_ROWS][DOT_VECTORS];

	FOR_EACH_SUM (rows, kind) {
		tile.groups[i][g] = (const void *)((const char *)in[i] + at + g * byte_group_size(kind));
		tile.sums[i][g][v].total = zero_term(kind, slice, tile.groups[i][g], g, v);
	}
	add_products(kind, rows, slice, &tile);
	FOR_EACH_SUM (rows, kind) {
		const struct byte_group *group = tile.groups[i][g];
		const vec products = __builtin_convertvector(tile.sums[i][g][v].total, vec) * group->scale;

		totals[i][v] = vec_fma(products, slice->scales[g][v], g ? totals[i][v] : sums[i].v[first + v]);
		if (kind.term == TERM_OFFSETS)
			totals[i][v] = vec_fma(vec_splat(group->scaled_sum), slice->offsets[g][v], totals[i][v]);
		if (g == kind.groups - 1)
			sums[i].v[first + v] = totals[i][v];
	}
}

/* `weights` is a copy, so that the compiler sees that stores to `sums` do not change it. */
TEMPLATE void multiply_panel_as(struct dot_kind kind, const struct packed weights, const struct gemm *gemm,
				const char *panel, struct strip *sums)
{
	const size_t runs = DIV_ROUND_UP(weights.inputs, RUN_INPUTS), run_size = kind.groups * byte_group_size(kind);
	const size_t slices_in_block = (size_t)weights.block / RUN_INPUTS * (PANEL_VECTORS / DOT_VECTORS);
	const size_t stride = DIV_ROUND_UP(weights.block_size, slices_in_block);
	const size_t rows = gemm->rows, tall = MAX(DOT_ROWS / kind.groups, 1);
	float *const *in = gemm->in;
	struct run run = run_at(&weights, panel, 0);
	uintptr_t ahead = (uintptr_t)panel + LEAD_BYTES;

	for (size_t at = 0; at < runs * run_size; at += run_size, run_advance(&weights, &run)) {
		for (int first = 0; first < PANEL_VECTORS; first += DOT_VECTORS, ahead += stride) {
			struct slice slice;
			size_t i = 0;

			UNROLL
			for (size_t offset = 0; offset < stride; offset += CACHE_LINE)
				__builtin_prefetch((const void *)(ahead + offset));
			decode_slice(kind, &weights, &run, first, &slice);
			for (; i + tall <= rows; i += tall)
				multiply_rows(kind, (int)tall, &slice, in + i, at, sums + i, first);
			for (; i < rows; i++)
				multiply_rows(kind, 1, &slice, in + i, at, sums + i, first);
		}
	}
}

typedef void dot_panel_fn(const struct gemm *gemm, const char *panel, struct strip *sums);

/* ---- Instances for one format ---- */

TEMPLATE struct dot_kind kind_of(const struct packed *weights, uint32_t dot_group)
{
	return (struct dot_kind){
		kind_bits(weights->coding),
		(int)(RUN_INPUTS / dot_group),
		weights->head.offsets ? TERM_OFFSETS
		: weights->head.zeros ? TERM_ZEROS
				      : TERM_FIXED_ZERO,
	};
}

TEMPLATE void multiply_panel_in(struct block_format format, const struct gemm *gemm, const char *panel,
				struct strip *sums)
{
	struct packed weights = { .inputs = gemm->weights->inputs, .panel_width = PANEL_WIDTH };

	packed_set_format(&weights, format);
	multiply_panel_as(kind_of(&weights, format.group), weights, gemm, panel, sums);
}

/* With a row or two, finding a slice's scales takes as many instructions as multiplying it. So the formats of most
 * published GGUF files have instances in which the whole layout is constant. */
#define DOT_FORMATS(X)                                                                                                 \
	X(q8_0, CODING_UINT8, SCALE_F16, 32)                                                                           \
	X(q6_k, CODING_UINT6, SCALE_F16, 16, .multipliers = true)                                                      \
	X(q5_k, CODING_UINT5, SCALE_F16, 32, .offsets = true, .multipliers = true)                                     \
	X(q4_k, CODING_UINT4, SCALE_F16, 32, .offsets = true, .multipliers = true)                                     \
	X(q4_0, CODING_UINT4, SCALE_F16, 32)                                                                           \
	X(iq4_xs, CODING_NL4, SCALE_F16, 32, .multipliers = true)                                                      \
	X(mxfp4, CODING_E2M1, SCALE_E8M0, 32)                                                                          \
	X(q3_k, CODING_UINT3, SCALE_F16, 16, .multipliers = true)

#define DEFINE_DOT_FORMAT(name, ...)                                                                                   \
	static void dot_##name(const struct gemm *gemm, const char *panel, struct strip *sums)                         \
	{                                                                                                              \
		multiply_panel_in((struct block_format){ __VA_ARGS__ }, gemm, panel, sums);                            \
	}
#define CHOOSE_DOT_FORMAT(name, ...)                                                                                   \
	if (weights->input.dot_group == weights->group &&                                                              \
	    packed_has_format(weights, (struct block_format){ __VA_ARGS__ }))                                          \
		return dot_##name;

DOT_FORMATS(DEFINE_DOT_FORMAT)

/* ---- Instances for all formats of one kind ---- */

#define DEFINE_DOT_PANEL(bits, groups, term)                                                                           \
	static inline void dot_##bits##_##groups##_##term(const struct gemm *gemm, const char *panel,                  \
							  struct strip *sums)                                          \
	{                                                                                                              \
		multiply_panel_as((struct dot_kind){ bits, groups, TERM_##term }, *gemm->weights, gemm, panel, sums);  \
	}
#define CHOOSE_DOT_PANEL(bits_, groups_, term_)                                                                        \
	if (kind.bits == (bits_) && kind.groups == (groups_) && kind.term == TERM_##term_)                             \
		return dot_##bits_##_##groups_##_##term_;

#define DOT_KINDS_OF(X, bits, term) X(bits, 1, term) X(bits, 2, term)
#if DOT_NARROW
/* clang-format off */
#define DOT_KINDS(X) \
	DOT_KINDS_OF(X, 4, FIXED_ZERO) DOT_KINDS_OF(X, 4, ZEROS) DOT_KINDS_OF(X, 4, OFFSETS) \
	DOT_KINDS_OF(X, 5, FIXED_ZERO) DOT_KINDS_OF(X, 5, OFFSETS) \
	DOT_KINDS_OF(X, 6, FIXED_ZERO) \
	DOT_KINDS_OF(X, 8, FIXED_ZERO) DOT_KINDS_OF(X, 8, ZEROS)
/* clang-format on */
#else
#define DOT_KINDS(X) DOT_KINDS_OF(X, 8, FIXED_ZERO) DOT_KINDS_OF(X, 8, ZEROS) DOT_KINDS_OF(X, 8, OFFSETS)
#endif

DOT_KINDS(DEFINE_DOT_PANEL)

/* ---- The GEMM ---- */

static dot_panel_fn *choose_dot_panel(const struct packed *weights)
{
	const struct dot_kind kind = kind_of(weights, weights->input.dot_group);

	DOT_FORMATS(CHOOSE_DOT_FORMAT)
	DOT_KINDS(CHOOSE_DOT_PANEL)
	abort();
}

void DOT_GEMM(const struct gemm *gemm)
{
	dot_panel_fn *const multiply_panel = choose_dot_panel(gemm->weights);
	struct strip sums[GEMM_MAX_ROWS];

	for (uint32_t first = gemm->first; first < gemm->end; first += PANEL_WIDTH) {
		memset(sums, 0, sizeof *sums * gemm->rows);
		multiply_panel(gemm, packed_panel(gemm->weights, first), sums);
		store_panel(gemm, first, sums);
	}
}
