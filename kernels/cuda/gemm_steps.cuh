/* The steps that both GEMMs take: finding a tile, and gathering its tokens. */
#pragma once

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
	uint32_t first_scale; /* of the token with the thread's number */
};

template <typename S>
DEVICE TokenSources<S> find_tokens(const gemm_params &p, const Work &work)
{
	TokenSources<S> from = {};

#pragma unroll
	for (uint32_t i = 0; i < S::TOKENS / COPY_ROWS; i++) {
		const uint32_t place = place_of(work.tile, i * COPY_ROWS + group_thread() / ROW_CHUNKS);

		from.lines[i] = input_row(p.tokens, p.input, place) * (p.input.pitch / PACK_TILE);
	}
	if (S::QUANTIZED && !S::GGUF && p.input.scales)
		from.first_scale = input_row(p.tokens, p.input, place_of(work.tile, group_thread())) *
				   (p.input.pitch >> INPUT_SPAN_SHIFT);
	from.input = (const uint8_t *)p.input.values + group_thread() % ROW_CHUNKS * CHUNK_BYTES;
	return from;
}

/* For a warpgroup. They are swizzled on the way to the stage, which is named by its offset in shared memory. The rows
 * beyond the last token keep whatever they held, since their results are dropped. A stage's second line is always
 * within the pitch. */
template <typename S>
DEVICE void copy_tokens(uint32_t stage, const TokenSources<S> &from, const gemm_params &p, uint32_t k_tile,
			uint32_t tokens)
{
	const uint32_t base = shared_address(shared_memory()) + stage, own_row = group_thread() / ROW_CHUNKS;
	const uint32_t own_chunk = base + S::TOKENS_OFFSET + swizzled(own_row, group_thread() % ROW_CHUNKS);
	const uint8_t *input = from.input + k_tile * (PACK_ROW_BYTES * S::TOKEN_LINES / S::K_TILES);

#pragma unroll
	for (uint32_t i = 0; i < S::TOKENS / COPY_ROWS; i++)
#pragma unroll
		for (uint32_t line = 0; line < S::TOKEN_LINES; line++)
			if (i * COPY_ROWS + own_row < tokens)
				cp_async_16(own_chunk + line * S::LINE_BYTES + i * COPY_BYTES,
					    input + (uint64_t)from.lines[i] * PACK_ROW_BYTES + line * PACK_ROW_BYTES,
					    CHUNK_BYTES);
	if (S::QUANTIZED && !S::GGUF && p.input.scales && group_thread() < tokens)
		cp_async_4(base + S::TOKEN_SCALES_OFFSET + group_thread() * sizeof(float),
			   p.input.scales + (from.first_scale + (k_tile * PACK_TILE >> INPUT_SPAN_SHIFT)));
}

/* ---- Scales ---- */

DEVICE uint32_t record_bytes(const scale_format &format)
{
	return PACK_TILE * (format.size + format.has_zeros);
}

/* How many scales a row has in its first `k_tiles`. */
DEVICE uint32_t spans_in(const scale_format &format, uint32_t k_tiles)
{
	return ((k_tiles * PACK_TILE - 1) >> format.span_shift) + 1;
}

/* How much of a tile of rows' records a stage needs. */
template <typename S>
DEVICE uint32_t staged_scale_bytes(const device_matrix &matrix)
{
	return matrix.uniform ? CHUNK_BYTES : spans_in(matrix.format, S::K_TILES) * record_bytes(matrix.format);
}
