/* The router's logits, in F32 from the unrounded input.
 *
 * Whatever the tile, a logit is summed in one order: lane l takes columns 4l to 4l + 3 of every 128, left to right,
 * and the 32 partial sums are then added in one fixed tree.
 */
#include "kernels/cuda/device.cuh"

DEVICE float add_products(float sum, const float4 &a, const float4 &b)
{
	return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

/* Adds up each of the first LIVE values over the warp, in the tree of warp_sum(). While several are left, a lane hands
 * half of them to its partner and takes over the other half, so 64 sums need 62 shuffles, not 320. Lane l ends with
 * the sums from number l * N / 32 on. */
template <int LIVE, int DISTANCE, int N>
DEVICE void warp_sums(float (&values)[N])
{
	if constexpr (LIVE == 1) {
		values[0] += __shfl_xor_sync(ALL_LANES, values[0], DISTANCE);
	} else {
		bool upper = lane_id() & DISTANCE;

#pragma unroll
		for (int i = 0; i < LIVE / 2; i++) {
			float low = values[i], high = values[i + LIVE / 2];

			values[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, DISTANCE);
		}
	}
	if constexpr (DISTANCE > 1)
		warp_sums<(LIVE + 1) / 2, DISTANCE / 2>(values);
}

/* A warp computes SIDE x SIDE logits. Where that overhangs the matrix it repeats the last row, and stores nothing. */
template <int SIDE, int UNROLL>
DEVICE void lane_sums(const router_params &p, uint32_t first_row, uint32_t first_column, float (&sums)[SIDE * SIDE])
{
	const uint32_t vectors = p.pitch / 4;
	const float4 *x = (const float4 *)p.x + (uint64_t)first_row * vectors + lane_id();
	const float4 *w = (const float4 *)p.weight + (uint64_t)first_column * vectors + lane_id();
	const uint32_t last_row = p.rows - 1 - first_row, last_column = p.columns - 1 - first_column;

#pragma unroll UNROLL
	for (uint32_t k = 0; k < vectors; k += WARP_LANES) {
		float4 weights[SIDE];

#pragma unroll
		for (int j = 0; j < SIDE; j++)
			weights[j] = __ldg(w + (smaller(j, last_column) * vectors + k));
#pragma unroll
		for (int i = 0; i < SIDE; i++) {
			float4 input = __ldg(x + (smaller(i, last_row) * vectors + k));

#pragma unroll
			for (int j = 0; j < SIDE; j++)
				sums[i * SIDE + j] = add_products(sums[i * SIDE + j], input, weights[j]);
		}
	}
}

template <int SIDE, int WARPS_DOWN, int WARPS_ACROSS, int UNROLL>
DEVICE void router_logits(const router_params &p)
{
	constexpr int N = SIDE * SIDE, PER_LANE = (N + WARP_LANES - 1) / WARP_LANES;
	const uint32_t blocks_across = pieces(p.columns, SIDE * WARPS_ACROSS);
	const uint32_t first_row = (blockIdx.x / blocks_across * WARPS_DOWN + warp_id() / WARPS_ACROSS) * SIDE;
	const uint32_t first_column = (blockIdx.x % blocks_across * WARPS_ACROSS + warp_id() % WARPS_ACROSS) * SIDE;
	float sums[N] = {};

	if (first_row >= p.rows || first_column >= p.columns)
		return;
	lane_sums<SIDE, UNROLL>(p, first_row, first_column, sums);
	warp_sums<N, WARP_LANES / 2>(sums);
	if (lane_id() * N % WARP_LANES) /* a lower lane holds the same sum */
		return;
#pragma unroll
	for (int i = 0; i < PER_LANE; i++) {
		uint32_t index = lane_id() * N / WARP_LANES + i;
		uint32_t row = first_row + index / SIDE, column = first_column + index % SIDE;

		if (row < p.rows && column < p.columns)
			p.logits[(uint64_t)row * p.logit_pitch + column] = sums[i] + p.bias[column];
	}
}

#define X(side, down, across, unroll)                                                                                  \
	extern "C" __global__ void __launch_bounds__((down) * (across)*WARP_LANES, 1)                                  \
		moe_router_##side(const router_params p)                                                               \
	{                                                                                                              \
		await_turn();                                                                                          \
		router_logits<side, down, across, unroll>(p);                                                          \
	}
ROUTER_TILES(X)
#undef X
