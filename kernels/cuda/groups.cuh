/* Both GEMMs take quantized weights a group at a time: one or two steps along K, decoded into registers. Scales that
 * cannot be folded into those are applied to the sums so far, which are then promoted to a second set. So no weight is
 * ever rounded.
 *
 * Each enum scaling has a type here or in gguf.cuh, which gives the shape of a group and selects a load_group().
 */
#pragma once

#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/gemm_steps.cuh"

enum Promotion {
	PROMOTED_NEVER,
	PROMOTED_EVERY_GROUP,
	PROMOTED_AFTER_SPANS, /* which are whole tiles */
};

/* A group adds TERMS terms to a sum. ROUNDED says that the tokens may have scales too. */
template <uint32_t STEPS_, uint32_t TERMS_, Promotion PROMOTION_, bool ROUNDED_, bool FOLDED_ = false>
struct GroupShape {
	static constexpr uint32_t STEPS = STEPS_, TERMS = TERMS_, PER_TILE = K_STEPS / STEPS;
	static constexpr Promotion PROMOTION = PROMOTION_;
	static constexpr bool ROUNDED = ROUNDED_, FOLDED = FOLDED_;
};

struct AnySpans : GroupShape<1, 1, PROMOTED_EVERY_GROUP, true> {
};

struct LongSpans : GroupShape<2, 1, PROMOTED_AFTER_SPANS, true> {
};

template <enum scale_type TYPE>
struct SpansOf32 : GroupShape<2, 1, PROMOTED_EVERY_GROUP, false> {
};

template <enum scale_type TYPE, bool ROUNDED>
struct Folded : GroupShape<2, 1, ROUNDED ? PROMOTED_AFTER_SPANS : PROMOTED_NEVER, ROUNDED, true> {
};

/* A warp's share of a group. The factors are the scales and then any offsets of a lane's upper and lower row. */
template <typename S, typename G>
struct Group {
	uint32_t fragments[G::STEPS][S::BANDS][4];
	float2 factors[G::TERMS][S::BANDS];
};

/* ---- A warp's place in a stage ---- */

struct StagedTile {
	uint32_t stage;	 /* its offset in shared memory */
	uint32_t number; /* among the stage's tiles along K */
};

template <typename S>
DEVICE uint32_t first_band()
{
	return warp_first_row<S>() % PACK_TILE / FRAGMENT;
}

/* Of the pairs of scales in a record, this is the lane's in its first band. */
template <typename S>
DEVICE uint32_t first_pair()
{
	return first_band<S>() * 8 + quad_id();
}

template <typename S>
DEVICE const uint8_t *codes_of(StagedTile tile, const device_matrix &matrix)
{
	return shared_memory() + (tile.stage + tile.number * tile_bytes<S>(matrix)) +
	       warp_first_row<S>() / PACK_TILE * S::WEIGHT_BYTES;
}

template <typename S>
DEVICE const uint8_t *record_of(StagedTile tile, uint32_t step, uint32_t span_shift, uint32_t bytes)
{
	return shared_memory() + (tile.stage + ((tile.number * PACK_TILE + step * FRAGMENT) >> span_shift) * bytes) +
	       S::SCALES_OFFSET + warp_first_row<S>() / PACK_TILE * S::SCALE_BYTES;
}

template <typename S>
DEVICE const uint8_t *record_of(StagedTile tile, uint32_t step, const scale_format &format)
{
	return record_of<S>(tile, step, format.span_shift, record_bytes(format));
}

/* Returns the scales of a lane's first two tokens; those of its next two are four on. */
template <typename S>
DEVICE const float2 *token_scales_of(uint32_t stage)
{
	return (const float2 *)(shared_memory() + stage + S::TOKEN_SCALES_OFFSET) + warp_first_token<S>() / 2 +
	       lane_in_quad();
}

/* ---- Loading a group. `number` counts groups along the tile. ---- */

/* Loads a lane's codes for an even step and the next. */
template <typename S>
DEVICE auto load_codes(StagedTile tile, const device_matrix &matrix, uint32_t band, uint32_t step)
{
	const uint32_t own = ((first_band<S>() + band) * 2 + step / 2) * WARP_LANES + lane_id();

	if constexpr (LAYOUT_BITS(S::LAYOUT) == 8)
		return ((const uint4 *)codes_of<S>(tile, matrix))[own];
	else
		return ((const uint2 *)codes_of<S>(tile, matrix))[own];
}

/* Returns what decode() needs for a pair of rows whose scales are not folded in. */
template <enum layout LAYOUT>
DEVICE uint32_t row_constants(const scale_format &format, const uint8_t *zeros, uint32_t pair)
{
	if constexpr (LAYOUT == LAYOUT_UINT8 || LAYOUT == LAYOUT_UINT4)
		return offsets_for<LAYOUT>(format.has_zeros ? load_byte_pair(zeros, pair)
							    : BOTH_HALVES << (LAYOUT_BITS(LAYOUT) - 1));
	else
		return BF16_POWER<E2M1_DEFICIT>;
}

template <typename S, typename G>
DEVICE void decode_group(Group<S, G> &to, const device_matrix &matrix, StagedTile tile, uint32_t number,
			 const uint8_t *zeros)
{
#pragma unroll
	for (uint32_t i = 0; i < S::BANDS; i++) {
		const auto codes = load_codes<S>(tile, matrix, i, number * G::STEPS);
		const uint32_t of_rows = row_constants<S::LAYOUT>(matrix.format, zeros, first_pair<S>() + 8 * i);

#pragma unroll
		for (uint32_t step = 0; step < G::STEPS; step++)
			decode<S::LAYOUT>(to.fragments[step][i], codes, of_rows, (number * G::STEPS + step) % 2);
	}
}

template <typename S>
DEVICE void load_row_scales(float2 (&to)[S::BANDS], const device_matrix &matrix, const uint8_t *record)
{
	load_scales(to, matrix.format, record, matrix.uniform ? 0 : first_pair<S>(), matrix.uniform ? 0 : 8);
}

template <typename S>
DEVICE void load_group(Group<S, AnySpans> &to, const device_matrix &matrix, StagedTile tile, uint32_t number)
{
	const uint8_t *record = record_of<S>(tile, number, matrix.format);

	load_row_scales<S>(to.factors[0], matrix, record);
	decode_group(to, matrix, tile, number, record + PACK_TILE * matrix.format.size);
}

/* The scales are left to load_span_factors(). */
template <typename S>
DEVICE void load_group(Group<S, LongSpans> &to, const device_matrix &matrix, StagedTile tile, uint32_t number)
{
	decode_group(to, matrix, tile, number, record_of<S>(tile, 0, matrix.format) + PACK_TILE * matrix.format.size);
}

template <typename S, enum scale_type TYPE>
DEVICE void load_group(Group<S, SpansOf32<TYPE>> &to, const device_matrix &matrix, StagedTile tile, uint32_t number)
{
	constexpr uint32_t SCALE_BYTES = PACK_TILE * (TYPE == SCALE_E8M0 ? 1 : 2);
	const uint8_t *record = record_of<S>(tile, 2 * number, 5, record_bytes(matrix.format));

	load_scales_as<TYPE>(to.factors[0], record, first_pair<S>(), 8);
	decode_group(to, matrix, tile, number, record + SCALE_BYTES);
}

/* One multiplication both corrects a pair's bias and scales it. */
template <typename S, enum scale_type TYPE, bool ROUNDED>
DEVICE void load_group(Group<S, Folded<TYPE, ROUNDED>> &to, const device_matrix &matrix, StagedTile tile,
		       uint32_t number)
{
	constexpr uint32_t SPAN_STEPS = TYPE == SCALE_E8M0 ? 2 : 1;
	const uint8_t *records =
		record_of<S>({ tile.stage + tile.number * (K_STEPS / SPAN_STEPS * PACK_TILE), 0 }, 0, 0, 0);

#pragma unroll
	for (uint32_t i = 0; i < S::BANDS; i++) {
		const uint2 codes = load_codes<S>(tile, matrix, i, 2 * number);

#pragma unroll
		for (uint32_t step = 0; step < 2; step++) {
			const uint32_t scales = load_byte_pair(records + (2 * number + step) / SPAN_STEPS * PACK_TILE,
							       first_pair<S>() + 8 * i);

			decode<LAYOUT_E2M1>(to.fragments[step][i], codes,
					    (scales << FOLDED_SCALE_SHIFT(TYPE)) + matrix.factor_base * BOTH_HALVES,
					    step);
		}
	}
}

/* ---- Promotion ---- */

/* For PROMOTED_AFTER_SPANS: the sums are promoted before each tile whose number has none of these bits. */
template <typename G>
DEVICE uint32_t promotion_mask(const gemm_params &p, const device_matrix &matrix)
{
	constexpr uint32_t NO_END = 31;
	const uint32_t span_shift =
		smaller(G::FOLDED ? NO_END : matrix.format.span_shift, p.input.scales ? INPUT_SPAN_SHIFT : NO_END);

	return (1U << span_shift) / PACK_TILE - 1;
}

template <typename S, typename G>
DEVICE void load_span_factors(Group<S, G> &to, const device_matrix &matrix, StagedTile tile)
{
	if constexpr (G::FOLDED) {
#pragma unroll
		for (float2 &factors : to.factors[0])
			factors = { 1.0F, 1.0F };
	} else {
		load_row_scales<S>(to.factors[0], matrix, record_of<S>(tile, 0, matrix.format));
	}
}

/* Adds a term to the sums of one tensor-core result. */
DEVICE void add_term(float (&sums)[4], const float (&product)[4], float2 of_rows)
{
#pragma unroll
	for (uint32_t r = 0; r < 4; r++)
		sums[r] = fmaf(product[r], r / 2 ? of_rows.y : of_rows.x, sums[r]);
}

DEVICE void scale_by_tokens(float (&product)[4], float2 of_tokens)
{
#pragma unroll
	for (uint32_t r = 0; r < 4; r++)
		product[r] *= r % 2 ? of_tokens.y : of_tokens.x;
}

/* Spoils the products. */
template <typename S, typename G, typename W>
DEVICE void promote(Sums<W> &sums, Sums<W> (&products)[G::TERMS], const Group<S, G> &group, const gemm_params &p,
		    uint32_t stage)
{
	if (G::ROUNDED && p.input.scales)
		sums.each_block([&](uint32_t i, uint32_t j) {
			scale_by_tokens(products[0].value[i][j], token_scales_of<S>(stage)[4 * j]);
		});
#pragma unroll
	for (uint32_t term = 0; term < G::TERMS; term++)
		sums.each_block([&](uint32_t i, uint32_t j) {
			add_term(sums.value[i][j], products[term].value[i][j], group.factors[term][i]);
		});
}
