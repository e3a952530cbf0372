/* The router's logits, from the unrounded input, on the tensor cores.
 *
 * An operand that is not BF16 is split into three BF16 terms, whose products are exact. Whatever the tile, a logit is
 * summed in one order: warp w takes every eighth run of 32 columns from run w on, and the warps' sums are then added
 * from the first to the last. Terms of zero change no sum, so a BF16 row gets the same bits if it is split along with
 * others.
 *
 * The rows are the instruction's A operand. As in shrink.cu, both operands come straight from global memory, and are
 * permuted alike along K.
 */
#pragma once

#include "kernels/cuda/tokens.cuh"
#include "kernels/cuda/vec8.cuh"

constexpr uint32_t RUN_COLUMNS = 4 * ROW_THREAD_COLUMNS, SPLIT_TERMS = 3;

/* Eight values of a row, in pairs, as so many terms from the largest down. */
template <uint32_t TERMS>
struct Split {
	uint32_t pairs[TERMS][4];
};

/* Returns what the term leaves of the value. An infinity leaves nothing. */
DEVICE float rest_of(float value, uint32_t term_bits)
{
	const float term = __uint_as_float(term_bits);

	return fabsf(term) < INFINITY ? value - term : 0.0F;
}

DEVICE Split<SPLIT_TERMS> split(Vec8 vec)
{
	Split<SPLIT_TERMS> terms;

#pragma unroll
	for (uint32_t i = 0; i < 4; i++) {
		float low = vec.value[2 * i], high = vec.value[2 * i + 1];

#pragma unroll
		for (auto &pairs : terms.pairs) {
			pairs[i] = bf16_pair(low, high);
			low = rest_of(low, pairs[i] << 16);
			high = rest_of(high, pairs[i] & 0xffff0000);
		}
	}
	return terms;
}

/* Takes the view's first row, whose columns beyond `cols` read as zeros. One term needs it to be narrow; see struct
 * router_step. */
template <uint32_t TERMS>
DEVICE Split<TERMS> load_input(const view &row, uint32_t column, uint32_t cols)
{
	if constexpr (TERMS == 1) {
		const uint4 v = column < cols ? *(const uint4 *)((const uint16_t *)row.address + column) : uint4{};

		return { { { v.x, v.y, v.z, v.w } } };
	} else {
		return split(load_x(row, 0, column, cols));
	}
}

template <uint32_t TERMS>
DEVICE Split<TERMS> load_weights(const view &row, uint32_t column)
{
	if constexpr (TERMS == 1)
		return load_input<1>(row, column, UINT32_MAX);
	else
		return split(load_vectors((const void *)row.address, DTYPE_F32, column));
}

DEVICE view from_row(view rows, uint32_t row)
{
	rows.address += row * rows.stride;
	return rows;
}

/* Products of the first terms are summed apart, since the tensor cores truncate each addition to the size of the sum.
 * Those that are under 2^-24 of the first are left out. */
struct Logits {
	float large[4], small[4];
};

template <uint32_t X, uint32_t W>
DEVICE void add_products(Logits &to, const Split<X> &upper, const Split<X> &lower, const Split<W> &weights)
{
#pragma unroll
	for (uint32_t i = 0; i < X; i++)
#pragma unroll
		for (uint32_t j = 0; j < W && i + j < SPLIT_TERMS; j++)
#pragma unroll
			for (uint32_t k = 0; k < 4; k += 2) {
				const uint32_t a[] = { upper.pairs[i][k], lower.pairs[i][k], upper.pairs[i][k + 1],
						       lower.pairs[i][k + 1] };

				if (i + j == 0)
					mma_bf16(to.large, a, weights.pairs[j][k], weights.pairs[j][k + 1]);
				else
					mma_bf16(to.small, a, weights.pairs[j][k], weights.pairs[j][k + 1]);
			}
}

/* A lane loads every eighth row of either operand, from number quad_id() on. What overhangs the logits repeats their
 * last row or column, and is not stored. */
template <uint32_t ROWS, uint32_t COLUMNS>
struct RouterTile {
	uint32_t first_row, first_column;
	view x[ROWS / 8], weights[COLUMNS / 8];
};

template <uint32_t X, uint32_t W, uint32_t ROWS, uint32_t COLUMNS>
DEVICE void sum_runs(Logits (&sums)[ROWS / FRAGMENT][COLUMNS / 8], const RouterTile<ROWS, COLUMNS> &tile,
		     uint32_t hidden)
{
	[[maybe_unused]] constexpr uint32_t UNROLL = X > 1 ? 1 : 8 * ROUTE_TILE_COLUMNS / COLUMNS / (W > 1 ? 2 : 1);

#pragma unroll UNROLL
	for (uint32_t run = warp_id() * RUN_COLUMNS; run < hidden; run += ROUTE_WARPS * RUN_COLUMNS) {
		const uint32_t column = run + lane_in_quad() * ROW_THREAD_COLUMNS;
		Split<X> x[ROWS / 8];

#pragma unroll
		for (uint32_t i = 0; i < ROWS / 8; i++)
			x[i] = load_input<X>(tile.x[i], column, hidden);
#pragma unroll
		for (uint32_t j = 0; j < COLUMNS / 8; j++) {
			const Split<W> weights = load_weights<W>(tile.weights[j], column);

#pragma unroll
			for (uint32_t i = 0; i < ROWS / FRAGMENT; i++)
				add_products(sums[i][j], x[2 * i], x[2 * i + 1], weights);
		}
	}
}

/* Shared memory holds each warp's sums. */
template <uint32_t ROWS, uint32_t COLUMNS>
DEVICE void store_logits(const router_step &p, const RouterTile<ROWS, COLUMNS> &tile,
			 const Logits (&sums)[ROWS / FRAGMENT][COLUMNS / 8])
{
	auto *of_warp = (float(*)[ROWS][COLUMNS])shared_memory();

#pragma unroll
	for (uint32_t i = 0; i < ROWS / 8; i++)
#pragma unroll
		for (uint32_t j = 0; j < COLUMNS / 8; j++) {
			const Logits &own = sums[i / 2][j];
			const uint32_t r = i % 2 * 2;

			*(float2 *)&of_warp[warp_id()][8 * i + quad_id()][8 * j + 2 * lane_in_quad()] = {
				own.large[r] + own.small[r], own.large[r + 1] + own.small[r + 1]
			};
		}
	__syncthreads();
	for (uint32_t index = threadIdx.x; index < ROWS * COLUMNS; index += ROUTE_THREADS) {
		const uint32_t row = tile.first_row + index / COLUMNS, column = tile.first_column + index % COLUMNS;
		float sum = 0.0F;

		if (row >= p.rows || column >= p.columns)
			continue;
#pragma unroll
		for (uint32_t warp = 0; warp < ROUTE_WARPS; warp++)
			sum += of_warp[warp][index / COLUMNS][index % COLUMNS];
		p.logits[(uint64_t)row * p.logit_pitch + column] = sum + p.bias[column];
	}
}

/* The first tiles of rows ask for the weights, while the kernel before this one still runs. */
template <uint32_t COLUMNS>
DEVICE void prefetch_router(const router_step &p, uint32_t block)
{
	const uint32_t first = block * COLUMNS;

	if (first >= p.columns)
		return;

	const uint64_t bytes = smaller(COLUMNS, p.columns - first) * p.weight.stride;

#pragma unroll 1
	for (uint64_t at = threadIdx.x * L2_LINE_BYTES; at < bytes; at += ROUTE_THREADS * L2_LINE_BYTES)
		prefetch_line(view_row(p.weight, first) + at);
}

/* For a block of ROUTE_THREADS. input_of(row) returns a view that starts at that row. */
template <uint32_t ROWS, uint32_t COLUMNS, typename Input>
DEVICE void compute_logits(const router_step &p, uint32_t block, Input input_of)
{
	const uint32_t across = pieces(p.columns, COLUMNS);
	RouterTile<ROWS, COLUMNS> tile = { block / across * ROWS, block % across * COLUMNS, {}, {} };
	Logits sums[ROWS / FRAGMENT][COLUMNS / 8] = {};

#pragma unroll
	for (uint32_t i = 0; i < ROWS / 8; i++)
		tile.x[i] = input_of(smaller(tile.first_row + 8 * i + quad_id(), p.rows - 1));
#pragma unroll
	for (uint32_t j = 0; j < COLUMNS / 8; j++)
		tile.weights[j] = from_row(p.weight, smaller(tile.first_column + 8 * j + quad_id(), p.columns - 1));
	if (p.weight.dtype == DTYPE_BF16)
		p.x_is_narrow ? sum_runs<1, 1>(sums, tile, p.hidden) : sum_runs<SPLIT_TERMS, 1>(sums, tile, p.hidden);
	else
		p.x_is_narrow ? sum_runs<1, SPLIT_TERMS>(sums, tile, p.hidden)
			      : sum_runs<SPLIT_TERMS, SPLIT_TERMS>(sums, tile, p.hidden);
	store_logits(p, tile, sums);
}
