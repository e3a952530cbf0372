/* The first and last stages, which read and write the clients' rows, and the sum of a row's slots. */
#include "kernels/cuda/vec8.cuh"

struct Position {
	uint32_t row, column;
};

DEVICE Position thread_position(uint32_t blocks_per_row)
{
	return { blockIdx.x / blocks_per_row,
		 blockIdx.x % blocks_per_row * ROW_BLOCK_COLUMNS + threadIdx.x * ROW_THREAD_COLUMNS };
}

DEVICE Vec8 load_x(const view &x, uint32_t row, uint32_t column, uint32_t cols)
{
	const uint8_t *from = view_row(x, row);
	Vec8 vec;

	if (x.dtype != DTYPE_F8_E4M3)
		return load_vec8(from, x.dtype, column, cols);
#pragma unroll
	for (uint32_t i = 0; i < ROW_THREAD_COLUMNS; i++)
		vec.value[i] = column + i < cols ? widen_e4m3(from[column + i]) * x.scale : 0.0F;
	return vec;
}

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

DEVICE void copy_choice(const device_batch &batch, const device_segment &segment, uint32_t row, uint32_t k)
{
	const view &ids = segment.ids, &weights = segment.weights;
	const uint32_t own_row = row - segment.first_row;
	const int64_t id = load_id(view_row(ids, own_row), ids.dtype, k);
	const float weight = weights.dtype ? load_float(view_row(weights, own_row), weights.dtype, k) : 1.0F;

	fill_slot(batch, segment, row, k,
		  id < INT32_MIN   ? INT32_MIN
		  : id > INT32_MAX ? INT32_MAX
				   : (int32_t)id,
		  weight);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) moe_prepare(const __grid_constant__ prepare_params p)
{
	await_turn();

	const auto [row, column] = thread_position(p.blocks_per_row);
	const device_segment &segment = segment_of(p.batch, row);
	row_buffer to = p.x;

	static_assert(LAYER_MAX_TOP_K <= ROW_THREADS, "thread k of a row's first block copies its k-th choice");
	if (!segment.routes) {
		to = p.expert_x;
		if (column < ROW_BLOCK_COLUMNS && threadIdx.x < segment.top_k)
			copy_choice(p.batch, segment, row, threadIdx.x);
	}
	if (p.row_adapters && column == 0)
		p.row_adapters[row] = segment.adapter;
	if (column < to.pitch)
		store_both(to, p.compute, row, column, load_x(segment.x, row - segment.first_row, column, to.cols));
}

DEVICE void accumulate(Vec8 &sum, float weight, const Vec8 &term)
{
#pragma unroll
	for (uint32_t i = 0; i < ROW_THREAD_COLUMNS; i++)
		sum.value[i] = fmaf(weight, term.value[i], sum.value[i]);
}

DEVICE Vec8 sum_slots(const device_batch &batch, const slot_results &results, const device_segment &segment,
		      uint32_t row, uint32_t column)
{
	constexpr uint32_t IN_FLIGHT = 4; /* loads are issued together, then added in order */
	const slot *slots = batch.slots + first_slot_of(segment, row);
	const uint32_t top_k = segment.top_k;
	Vec8 sum = {};

	if (results.summed)
		return load_exact(results.rows.exact, results.rows.pitch, row, column);
	for (uint32_t first = 0; first < top_k; first += IN_FLIGHT) {
		Vec8 terms[IN_FLIGHT] = {};
		float weights[IN_FLIGHT] = {};

#pragma unroll
		for (uint32_t i = 0; i < IN_FLIGHT; i++) {
			const slot s = slots[smaller(first + i, top_k - 1)];

			if (first + i < top_k && s.expert != EXPERT_NONE) {
				weights[i] = results.weighted ? 1.0F : s.weight;
				terms[i] = load_exact(results.rows.exact, results.rows.pitch, s.place, column);
			}
		}
#pragma unroll
		for (uint32_t i = 0; i < IN_FLIGHT; i++)
			accumulate(sum, weights[i], terms[i]);
	}
	return sum;
}

/* For a layer that does more with the routed sum than add to it. */
extern "C" __global__ void __launch_bounds__(ROW_THREADS, 1) moe_combine(const __grid_constant__ combine_params p)
{
	await_turn();

	const auto [row, column] = thread_position(p.blocks_per_row);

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

extern "C" __global__ void __launch_bounds__(ROW_THREADS) moe_finish(const __grid_constant__ finish_params p)
{
	await_turn();

	const auto [row, column] = thread_position(p.blocks_per_row);
	const device_segment &segment = segment_of(p.batch, row);
	const bool whole = segment.is_whole;
	const uint32_t cols = whole ? p.hidden : p.results.rows.cols;

	if (blockIdx.x == 0)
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

/* Gathers the rows that go to other ranks, or adds up what has come back. */
extern "C" __global__ void __launch_bounds__(ROW_THREADS) moe_move(const move_params p)
{
	await_turn();

	const auto [row, column] = thread_position(p.blocks_per_row);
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
