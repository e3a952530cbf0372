/* Sorts the slots by expert, and cuts each expert's run into token tiles.
 *
 * The slots have already been counted. Every block works out for itself where each expert starts, which is cheaper
 * than one more launch. Then a thread places slot i and describes tile i, for each i of its share.
 *
 * Shared memory holds a Tally per warp, then one per expert.
 */
#pragma once

#include "kernels/cuda/device.cuh"

struct Tally {
	uint32_t places, tiles;
};

DEVICE Tally operator+(Tally a, Tally b)
{
	return { a.places + b.places, a.tiles + b.tiles };
}

DEVICE Tally tally_of(const device_batch &batch, const sort_step &p, uint32_t expert)
{
	uint32_t count = batch.counts[expert];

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

DEVICE const Tally *expert_starts(const device_batch &batch, const sort_step &p)
{
	Tally *warp_totals = (Tally *)shared_memory(), *starts = warp_totals + ROUTE_WARPS;
	const uint32_t share = pieces(batch.experts, ROUTE_THREADS);
	const uint32_t first = threadIdx.x * share, end = smaller(first + share, batch.experts);
	Tally sum = {};

	for (uint32_t e = first; e < end; e++)
		sum = sum + tally_of(batch, p, e);
	sum = sum_before(sum, warp_totals);
	for (uint32_t e = first; e < end; e++) {
		starts[e] = sum;
		sum = sum + tally_of(batch, p, e);
	}
	__syncthreads();
	return starts;
}

DEVICE token_tile describe_tile(const device_batch &batch, const sort_step &p, const Tally *starts, uint32_t index)
{
	uint32_t expert = find_range(batch.experts, index, [=](uint32_t e) { return starts[e].tiles; });
	uint32_t nth = index - starts[expert].tiles;
	Tally tally = tally_of(batch, p, expert);

	if (nth >= tally.tiles)
		return {};

	uint32_t skipped = nth * p.tile_tokens;

	return { expert, starts[expert].places + skipped, smaller(tally.places - skipped, p.tile_tokens),
		 tally.tiles == 1 };
}

DEVICE void start_tile(const device_batch &batch, const sort_step &p, const Tally *starts, uint32_t index)
{
	p.tiles[index] = describe_tile(batch, p, starts, index);
	p.queue.finished[index] = 0;
	for (uint32_t span = 0; span < p.queue.spans; span++)
		p.queue.arrivals[(uint64_t)index * p.queue.spans + span] = 0;
}

DEVICE void place_slot(const device_batch &batch, const sort_step &p, const Tally *starts, uint32_t index)
{
	const slot s = batch.slots[index];

	if (has_place(s)) {
		uint32_t place = starts[s.expert].places + s.place;

		batch.slots[index].place = place;
		p.rows[place] = s.row;
	}
}

/* For block number `block` of those that sort. There are never more tiles than slots. */
DEVICE void sort_slots(const device_batch &batch, const sort_step &p, uint32_t block, uint32_t blocks)
{
	const Tally *starts = expert_starts(batch, p);
	const uint32_t first = block * ROUTE_THREADS + threadIdx.x, last = batch.experts - 1;

	if (first == 0)
		*p.queue.head = { starts[last].tiles + tally_of(batch, p, last).tiles, 0 };
	for (uint32_t index = first; index < p.n_slots; index += blocks * ROUTE_THREADS) {
		if (index < p.n_tiles)
			start_tile(batch, p, starts, index);
		place_slot(batch, p, starts, index);
	}
}
