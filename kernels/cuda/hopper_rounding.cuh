/* Rounds the first GEMM's output to FP8 for the second, with the very bits of moe_transform.
 *
 * A span's scale needs all of its 128 columns, which up to four consumers compute, in several blocks. Each stores its
 * columns in F32 and counts itself. The last reads the span back from L2 and rounds it, so none waits for another.
 */
#pragma once

#include "kernels/cuda/hopper_shape.cuh"
#include "kernels/cuda/rounding.cuh"

constexpr uint32_t SPAN_THREADS = INPUT_SPAN / ROW_THREAD_COLUMNS, SPAN_TOKENS = GEMM_THREADS / SPAN_THREADS;

/* For a whole warp. What overhangs the tile stands for its last token, and stores nothing. */
DEVICE void round_columns(const hopper_params &h, const rounding &rule, Vec8 vec, uint64_t start, uint32_t column,
			  bool wanted)
{
	const float amax = group_amax<INPUT_SPAN>(vec);
	const float scale = rule.kind == ROUNDING_E4M3_DYNAMIC ? dynamic_scale(rule, amax) : rule.scale;

#pragma unroll
	for (float &value : vec.value)
		value /= scale;

	const uint2 codes = interleaved_codes(vec);

	if (wanted)
		store_global((uint8_t *)(h.rounding.values + start) + column, codes);
	if (wanted && column % INPUT_SPAN == 0)
		h.rounding.scales[(start + column) / INPUT_SPAN] = scale;
}

/* Each turn's load is issued during the turn before. The columns beyond the width count as zeros. */
DEVICE void round_span(const hopper_params &h, const token_tile &tile, uint32_t span)
{
	const row_buffer &from = h.gemms[0].output;
	const rounding rule = h.rounding.transforms[tile.expert].rounding;
	const uint32_t column = span * INPUT_SPAN + group_thread() % SPAN_THREADS * ROW_THREAD_COLUMNS;
	const uint32_t own_token = group_thread() / SPAN_THREADS;
	auto start_of = [&](uint32_t token) { return (uint64_t)place_of(tile, token) * from.pitch; };
	auto load = [&](uint32_t token) {
		return load_vec8(from.exact + start_of(token), DTYPE_F32, column, from.cols);
	};
	Vec8 next = load(own_token);

#pragma unroll 1
	for (uint32_t first = 0; first < tile.count; first += SPAN_TOKENS) {
		const uint32_t token = first + own_token;
		const Vec8 vec = next;

		next = load(token + SPAN_TOKENS);
		round_columns(h, rule, vec, start_of(token), column, token < tile.count);
	}
}

/* For a consumer that has stored the rows that `work` begins with. Says whether it has completed their span. */
template <typename S>
DEVICE bool round_if_last(const hopper_params &h, const Work &work, const Consumer<S> &own)
{
	const gemm_params &p = h.gemms[0];
	const uint32_t span_tiles = INPUT_SPAN / PACK_TILE << (p.gate == GATE_INTERLEAVED);
	const uint32_t row_tile = work.first_row / PACK_TILE, span = row_tile / span_tiles;

	if (row_tile >= p.row_tiles)
		return false;

	const bool last = arrives_last(&h.queue.arrivals[(uint64_t)work.tile_number * h.queue.spans + span],
				       smaller(span_tiles, p.row_tiles - span * span_tiles), group_thread() == 0,
				       (uint32_t *)own.results, [&] { own.synchronize(); });

	if (last)
		round_span(h, work.tile, span);
	own.synchronize();
	return last;
}
