/* Sorts the slots by expert, and cuts each expert's run into token tiles.
 *
 * The slots have already been counted. Every block works out for itself where each expert starts, which is cheaper
 * than one more launch. Then thread i of the grid places slot i and describes tile i.
 *
 * Shared memory holds a Tally per warp, then one per expert.
 */
#include "kernels/cuda/device.cuh"

struct Tally {
	uint32_t places, tiles;
};

DEVICE Tally operator+(Tally a, Tally b)
{
	return { a.places + b.places, a.tiles + b.tiles };
}

DEVICE Tally tally_of(const sort_params &p, uint32_t expert)
{
	uint32_t count = p.batch.counts[expert];

	return { count, pieces(count, p.tile_tokens) };
}

/* The sum of `own` over the block's lower threads. */
DEVICE Tally sum_before(Tally own, Tally *warp_totals)
{
	Tally before = {}, total = own;

#pragma unroll
	for (int distance = 1; distance < WARP_LANES; distance *= 2) {
		Tally other = { __shfl_xor_sync(ALL_LANES, total.places, distance),
				__shfl_xor_sync(ALL_LANES, total.tiles, distance) };

		if (lane_id() & distance)
			before = before + other;
		total = total + other;
	}
	if (lane_id() == 0)
		warp_totals[warp_id()] = total;
	__syncthreads();
	for (uint32_t warp = 0; warp < warp_id(); warp++)
		before = before + warp_totals[warp];
	return before;
}

DEVICE const Tally *expert_starts(const sort_params &p)
{
	Tally *warp_totals = (Tally *)shared_memory(), *starts = warp_totals + SORT_THREADS / WARP_LANES;
	const uint32_t share = pieces(p.batch.experts, SORT_THREADS);
	const uint32_t first = threadIdx.x * share, end = smaller(first + share, p.batch.experts);
	Tally sum = {};

	for (uint32_t e = first; e < end; e++)
		sum = sum + tally_of(p, e);
	sum = sum_before(sum, warp_totals);
	for (uint32_t e = first; e < end; e++) {
		starts[e] = sum;
		sum = sum + tally_of(p, e);
	}
	__syncthreads();
	return starts;
}

DEVICE token_tile describe_tile(const sort_params &p, const Tally *starts, uint32_t index)
{
	uint32_t expert = find_range(p.batch.experts, index, [=](uint32_t e) { return starts[e].tiles; });
	uint32_t nth = index - starts[expert].tiles;
	Tally tally = tally_of(p, expert);

	if (nth >= tally.tiles)
		return {};

	uint32_t skipped = nth * p.tile_tokens;

	return { expert, starts[expert].places + skipped, smaller(tally.places - skipped, p.tile_tokens) };
}

extern "C" __global__ void __launch_bounds__(SORT_THREADS) moe_sort(const sort_params p)
{
	await_turn();

	const Tally *starts = expert_starts(p);
	const uint32_t index = blockIdx.x * SORT_THREADS + threadIdx.x, last = p.batch.experts - 1;

	if (index == 0)
		*p.queue.head = { starts[last].tiles + tally_of(p, last).tiles, 0 };
	if (index < p.n_tiles) {
		p.tiles[index] = describe_tile(p, starts, index);
		p.queue.finished[index] = 0;
	}
	if (index >= p.n_slots)
		return;

	const slot s = p.batch.slots[index];

	if (s.expert != EXPERT_NONE) {
		uint32_t place = starts[s.expert].places + s.place;

		p.batch.slots[index].place = place;
		p.rows[place] = s.row;
	}
}
