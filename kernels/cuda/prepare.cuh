/* Copies the clients' rows to scratch memory, with any choices of experts that they bring. */
#pragma once

#include "kernels/cuda/vec8.cuh"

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

/* `first` is as for thread_position(). */
DEVICE void prepare_rows(const device_batch &batch, const prepare_step &p, uint32_t first)
{
	const auto [row, column] = thread_position(first, p.blocks_per_row);

	if (row >= p.rows)
		return;

	const device_segment &segment = segment_of(batch, row);
	const uint32_t k = column / ROW_THREAD_COLUMNS;
	row_buffer to = p.x;

	static_assert(LAYER_MAX_TOP_K <= ROW_THREADS, "thread k of a row copies its k-th choice");
	if (!segment.routes) {
		to = p.expert_x;
		if (k < segment.top_k)
			copy_choice(batch, segment, row, k);
	}
	if (p.row_adapters && column == 0)
		p.row_adapters[row] = segment.adapter;
	if (column < to.pitch)
		store_both(to, p.compute, row, column, load_x(segment.x, row - segment.first_row, column, to.cols));
}
