/* The steps that both GEMMs take: finding a tile, gathering its tokens, decoding weights and applying their scales. */
#pragma once

#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/gemm_shape.cuh"

constexpr uint32_t CHUNK_BYTES = 16; /* of one cp.async, and of a row of one 8x8 matrix */
constexpr uint32_t ROW_CHUNKS = PACK_ROW_BYTES / CHUNK_BYTES;
constexpr uint32_t COPY_BYTES = GEMM_THREADS * CHUNK_BYTES; /* that a warpgroup copies with one instruction */
constexpr uint32_t COPY_ROWS = COPY_BYTES / PACK_ROW_BYTES;
constexpr uint32_t K_STEPS = PACK_TILE / FRAGMENT;

/* Blocks that start together cover this many token tiles by a run of weight rows, so both are reused from L2. */
constexpr uint32_t TILES_PER_GROUP = 8;

DEVICE uint32_t swizzled(uint32_t row, uint32_t chunk)
{
	return row * PACK_ROW_BYTES + (chunk ^ (row % ROW_CHUNKS)) * CHUNK_BYTES;
}

template <typename S>
DEVICE uint32_t blocks_across(const gemm_params &p)
{
	return pieces(p.row_tiles, S::WEIGHT_TILES);
}

/* Piece `index` of the work on token tiles [first, first + count). */
template <typename S>
DEVICE Work find_work(const gemm_params &p, uint32_t first, uint32_t count, uint32_t index)
{
	const uint32_t group_blocks = TILES_PER_GROUP * blocks_across<S>(p);
	const uint32_t skipped = index / group_blocks * TILES_PER_GROUP, within = index % group_blocks;
	const uint32_t group_tiles = smaller(TILES_PER_GROUP, count - skipped);
	const uint32_t number = first + skipped + within % group_tiles;

	return { tile_at(p.tokens, number), within / group_tiles * S::ROWS, number };
}

/* ---- Tokens ---- */

/* Where one thread's copies come from, at K = 0. They are counted in lines of 128 bytes, since a pointer for each would
 * not leave the largest tile enough registers. */
template <typename S>
struct TokenSources {
	const uint8_t *input;
	uint32_t lines[S::TOKENS / COPY_ROWS];
};

template <typename S>
DEVICE TokenSources<S> find_tokens(const gemm_params &p, const Work &work)
{
	TokenSources<S> from;

#pragma unroll
	for (uint32_t i = 0; i < S::TOKENS / COPY_ROWS; i++) {
		const uint32_t place = place_of(work.tile, i * COPY_ROWS + group_thread() / ROW_CHUNKS);

		from.lines[i] = input_row(p.tokens, p.input, place) * (p.input.pitch / PACK_TILE);
	}
	from.input = (const uint8_t *)p.input.values + group_thread() % ROW_CHUNKS * CHUNK_BYTES;
	return from;
}

/* For a warpgroup. They are swizzled on the way to the stage, which is named by its offset in shared memory. */
template <typename S>
DEVICE void copy_tokens(uint32_t stage, const TokenSources<S> &from, uint32_t k_tile, uint32_t tokens)
{
	const uint32_t own_row = group_thread() / ROW_CHUNKS;
	const uint32_t own_chunk = shared_address(shared_memory()) + stage + S::TOKENS_OFFSET +
				   swizzled(own_row, group_thread() % ROW_CHUNKS);

#pragma unroll
	for (uint32_t i = 0; i < S::TOKENS / COPY_ROWS; i++)
		cp_async_16(own_chunk + i * COPY_BYTES,
			    from.input + (uint64_t)(from.lines[i] + k_tile) * PACK_ROW_BYTES,
			    i * COPY_ROWS + own_row < tokens ? CHUNK_BYTES : 0);
}

/* ---- Quantized weights ---- */

/* A warp's share of one step along K. */
template <typename S>
struct Weights {
	uint32_t fragments[S::BANDS][4];
	float2 scales[S::BANDS]; /* if the step promotes */
};

/* What quantized weights carry from step to step. */
template <typename S>
struct Decoder {
	scale_format format;
	uint32_t promotion_mask; /* one less than the steps between promotions */
	Codes codes[S::BANDS];
	Sums<S> unscaled;
};

struct Step {
	uint32_t k_tile, within;
};

/* How many scales a row has in its first `k_tiles`. */
DEVICE uint32_t spans_in(const scale_format &format, uint32_t k_tiles)
{
	return ((k_tiles * PACK_TILE - 1) >> format.span_shift) + 1;
}

template <typename S>
DEVICE bool folds_scales(const scale_format &format)
{
	return S::LAYOUT == LAYOUT_E2M1 && format.size == 1;
}

template <typename S>
DEVICE Decoder<S> decoder_for(const gemm_params &p, const device_matrix &matrix)
{
	constexpr uint32_t NO_END = 31;
	const uint32_t span_shift = smaller(folds_scales<S>(matrix.format) ? NO_END : matrix.format.span_shift,
					    p.input.scales ? INPUT_SPAN_SHIFT : NO_END);
	Decoder<S> decoder = { matrix.format, (1U << span_shift) / FRAGMENT - 1, {}, {} };

#pragma unroll
	for (Codes &codes : decoder.codes)
		codes.of_row[0] = codes.of_row[1] =
			S::INTEGER ? offset_for<S::LAYOUT>(1U << (LAYOUT_BITS(S::LAYOUT) - 1)) : BF16_POWER<0>;
	return decoder;
}

template <typename S>
DEVICE bool promotes(const gemm_params &p, const Decoder<S> &decoder, Step step)
{
	if (step.within < K_STEPS - 1)
		return ((step.within + 1) & decoder.promotion_mask) == 0;
	return ((step.k_tile + 1) * K_STEPS & decoder.promotion_mask) == 0 || step.k_tile + 1 == p.k_tiles;
}

template <typename S>
DEVICE void decode_weights(Weights<S> &to, Decoder<S> &decoder, const gemm_params &p, const uint8_t *stage, Step step)
{
	constexpr uint32_t BAND_LOADS = LAYOUT_BITS(S::LAYOUT) / 4, LOAD_STEPS = K_STEPS / BAND_LOADS;
	const scale_format &format = decoder.format;
	const uint32_t row = warp_first_row<S>(), pair = row % PACK_TILE / 2 + quad_id();
	const uint4 *codes = (const uint4 *)stage + row / FRAGMENT * BAND_LOADS * WARP_LANES + lane_id();
	const uint8_t *record = stage + S::SCALES_OFFSET + row / PACK_TILE * PACK_MAX_SCALE_BYTES +
				(step.within * FRAGMENT >> format.span_shift) * record_bytes(format);

	if (S::INTEGER && format.has_zeros && (step.within & decoder.promotion_mask) == 0)
#pragma unroll
		for (uint32_t i = 0; i < S::BANDS; i++)
			load_offsets<S::LAYOUT>(decoder.codes[i], format, record, pair + 8 * i);
	if (folds_scales<S>(format)) {
#pragma unroll
		for (uint32_t i = 0; i < S::BANDS; i++) {
			if ((step.within * FRAGMENT & ((1U << format.span_shift) - 1)) == 0)
				load_factors(decoder.codes[i], format, record, pair + 8 * i);
			to.scales[i] = { 1.0F, 1.0F };
		}
	} else if (promotes(p, decoder, step)) {
		load_scales(to.scales, format, record, pair);
	}
#pragma unroll
	for (uint32_t i = 0; i < S::BANDS; i++) {
		if (step.within % LOAD_STEPS == 0)
			decoder.codes[i].words = codes[(i * BAND_LOADS + step.within / LOAD_STEPS) * WARP_LANES];
		decode<S::LAYOUT>(to.fragments[i], decoder.codes[i], step.within);
	}
}

template <typename S>
DEVICE void apply_input_scales(Sums<S> &sums, const gemm_params &p, const Work &work, uint32_t k_tile)
{
	const uint32_t spans = p.input.pitch >> INPUT_SPAN_SHIFT;
	const float *scales =
		p.input.scales + (uint64_t)work.tile.first * spans + (k_tile * PACK_TILE >> INPUT_SPAN_SHIFT);

	sums.each([&](uint32_t i, uint32_t j, uint32_t r) {
		const uint32_t token = warp_first_token<S>() + j * 8 + lane_in_quad() * 2 + r % 2;

		sums.value[i][j][r] *= __ldg(scales + smaller(token, work.tile.count - 1) * spans);
	});
}

/* After a step's products have been added to the unscaled sums. */
template <typename S>
DEVICE void promote_if_due(Sums<S> &sums, Decoder<S> &decoder, const Weights<S> &weights, const gemm_params &p,
			   const Work &work, Step step)
{
	if (!promotes(p, decoder, step))
		return;
	if (p.input.scales)
		apply_input_scales(decoder.unscaled, p, work, step.k_tile);
	sums.each([&](uint32_t i, uint32_t j, uint32_t r) {
		const float2 &scales = weights.scales[i];

		sums.value[i][j][r] =
			fmaf(decoder.unscaled.value[i][j][r], r / 2 ? scales.y : scales.x, sums.value[i][j][r]);
	});
	decoder.unscaled = {};
}

template <typename S>
DEVICE void apply_outer_scale(Sums<S> &sums, const device_matrix &matrix)
{
	sums.each([&](uint32_t i, uint32_t j, uint32_t r) { sums.value[i][j][r] *= matrix.outer_scale[r / 2]; });
}
