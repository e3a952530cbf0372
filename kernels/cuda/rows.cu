/* The last stage, which adds up a row's slots and writes the client's row. */
#include "kernels/cuda/health.cuh"
#include "kernels/cuda/vec8.cuh"

DEVICE void store_y(const view &y, uint32_t row, uint32_t column, uint32_t cols, const Vec8 &vec)
{
	uint8_t *to = view_row(y, row);

	if (y.dtype != DTYPE_F8_E4M3) {
		store_vec8(to, y.dtype, column, cols, vec);
		return;
	}
#pragma unroll
	for (uint32_t i = 0; i < ROW_THREAD_COLUMNS; i++)
		if (column + i < cols)
			to[column + i] = narrow_e4m3(vec.value[i] / y.scale);
}

DEVICE void accumulate(Vec8 &sum, float weight, const Vec8 &term)
{
#pragma unroll
	for (uint32_t i = 0; i < ROW_THREAD_COLUMNS; i++)
		sum.value[i] = fmaf(weight, term.value[i], sum.value[i]);
}

/* Loads of 128 bytes in all are issued together, and then added in order. */
template <enum dtype DTYPE, typename T>
DEVICE Vec8 sum_results(const T *rows, const slot_results &results, const slot *slots, uint32_t top_k, uint32_t column)
{
	constexpr uint32_t IN_FLIGHT = 128 / sizeof(T[ROW_THREAD_COLUMNS]);
	Vec8 sum = {};

	for (uint32_t first = 0; first < top_k; first += IN_FLIGHT) {
		uint4 terms[IN_FLIGHT][sizeof(T) / 2] = {};
		float weights[IN_FLIGHT] = {};

#pragma unroll
		for (uint32_t i = 0; i < IN_FLIGHT; i++) {
			const slot s = slots[smaller(first + i, top_k - 1)];
			const uint4 *from = (const uint4 *)(rows + (uint64_t)s.place * results.rows.pitch + column);

			if (first + i < top_k && has_place(s)) {
				weights[i] = results.weighted ? 1.0F : s.weight;
#pragma unroll
				for (uint32_t j = 0; j < sizeof(T) / 2; j++)
					terms[i][j] = from[j];
			}
		}
#pragma unroll
		for (uint32_t i = 0; i < IN_FLIGHT; i++)
			accumulate(sum, weights[i], load_vectors(terms[i], DTYPE, 0));
	}
	return sum;
}

DEVICE void add_identities(Vec8 &sum, const Vec8 &input, const slot *slots, uint32_t top_k)
{
	for (uint32_t k = 0; k < top_k; k++)
		if (slots[k].expert == SLOT_IDENTITY)
			accumulate(sum, slots[k].weight, input);
}

DEVICE Vec8 sum_slots(const device_batch &batch, const slot_results &results, const device_segment &segment,
		      uint32_t row, uint32_t column)
{
	const slot *slots = batch.slots + first_slot_of(segment, row);
	Vec8 sum;

	if (results.summed)
		sum = load_exact(results.rows.exact, results.rows.pitch, row, column);
	else if (results.rows.narrow)
		sum = sum_results<DTYPE_BF16>(results.rows.narrow, results, slots, segment.top_k, column);
	else
		sum = sum_results<DTYPE_F32>(results.rows.exact, results, slots, segment.top_k, column);
	if (results.inputs)
		add_identities(sum, load_exact(results.inputs, results.rows.pitch, row, column), slots, segment.top_k);
	return sum;
}

/* For a layer that does more with the routed sum than add to it. */
extern "C" __global__ void __launch_bounds__(ROW_THREADS, 1) moe_combine(const __grid_constant__ combine_params p)
{
	await_turn();

	const auto [row, column] = thread_position(blockIdx.x, p.blocks_per_row);

	if (column < p.sums.cols)
		store_both(p.sums, p.compute, row, column,
			   sum_slots(p.batch, p.results, segment_of(p.batch, row), row, column));
	else if (column < p.sums.pitch)
		store_both(p.sums, p.compute, row, column, {});
}

/* For one block. The next batch then needs no copy or fill before its first kernel. */
DEVICE void clear_counts(const device_batch &batch)
{
	for (uint32_t expert = threadIdx.x; expert < batch.experts; expert += ROW_THREADS)
		batch.counts[expert] = 0;
}

DEVICE void finish_row(const finish_params &p, uint32_t block)
{
	const auto [row, column] = thread_position(block, p.blocks_per_row);
	const device_segment &segment = segment_of(p.batch, row);
	const bool whole = segment.is_whole;
	const uint32_t cols = whole ? p.hidden : p.results.rows.cols;

	if (block == 0)
		clear_counts(p.batch);
	if (!segment.runs_experts || column >= cols)
		return;

	Vec8 sum = whole && p.routed ? load_exact(p.routed, p.pitch, row, column)
				     : sum_slots(p.batch, p.results, segment, row, column);

	if (whole && p.shared) {
		float gate = p.shared_logits ? sigmoid(p.shared_logits[(uint64_t)row * p.logit_pitch]) : 1.0F;

		accumulate(sum, gate, load_exact(p.shared, p.pitch, row, column));
	}
	store_y(segment.y, row - segment.first_row, column, cols, sum);
}

/* Health needs only the logits, so in a chain its blocks run under the kernel before this one, which must not have made
 * those. Outside a chain they run beside the rows' blocks. */
extern "C" __global__ void __launch_bounds__(ROW_THREADS, 4) moe_finish(const __grid_constant__ finish_params p)
{
	if (blockIdx.x < p.health.chunks) {
		run_ahead();
		measure_chunk(p.batch, p.health, blockIdx.x);
	}
	await_turn();
	if (blockIdx.x >= p.health.chunks)
		finish_row(p, blockIdx.x - p.health.chunks);
}

/* Gathers the rows that go to other ranks, or adds up what has come back. */
extern "C" __global__ void __launch_bounds__(ROW_THREADS) moe_move(const move_params p)
{
	await_turn();

	const auto [row, column] = thread_position(blockIdx.x, p.blocks_per_row);
	const row_move &move = p.move;

	if (column >= move.columns)
		return;

	uint8_t *spread = view_row(move.spread, ((const uint32_t *)move.numbers)[row]),
		*packed = view_row(move.packed, row);
	Vec8 vec = load_vec8(spread, DTYPE_F32, column, move.columns);

	if (move.add) {
		accumulate(vec, 1, load_vec8(packed, DTYPE_F32, column, move.columns));
		store_vec8(spread, DTYPE_F32, column, move.columns, vec);
	} else {
		store_vec8(packed, move.packed.dtype, column, move.columns, vec);
	}
}
