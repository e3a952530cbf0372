/* Which tiles a block of hopper.cu works on. Each has a ticket: its number in one order for the whole grid.
 *
 * For one GEMM, the blocks take the tickets in turn. For two, the order goes wave by wave:
 *
 *	| wave 0, first GEMM | wave 0, second GEMM | wave 1, first GEMM | ...
 *
 * and a block draws its next ticket from a counter. A tile of the second GEMM waits for tiles of the first, whose
 * tickets are lower. So some block that is running has drawn each of them, however few blocks run at once.
 */
#pragma once

#include "kernels/cuda/hopper_shape.cuh"

/* One thread draws the block's ticket number `nth`, and every warp reads it. */
template <typename S>
struct Tickets {
	uint32_t stages;

	__device__ __forceinline__ uint8_t *entry(uint32_t nth) const
	{
		return shared_memory() + S::tickets_offset(stages) + nth % HOPPER_TICKETS * HOPPER_TICKET_BYTES;
	}

	__device__ __forceinline__ uint32_t full(uint32_t nth) const
	{
		return shared_address(entry(nth));
	}

	__device__ __forceinline__ uint32_t empty(uint32_t nth) const
	{
		return full(nth) + HOPPER_BARRIER_BYTES / 2;
	}

	__device__ __forceinline__ uint32_t draw(const tile_queue &queue, uint32_t nth) const
	{
		uint32_t *ticket = (uint32_t *)(entry(nth) + HOPPER_BARRIER_BYTES);
		const uint32_t lap = nth / HOPPER_TICKETS % 2;

		if (agreed(warp_id()) == S::CONSUMERS * GEMM_WARPS) {
			mbarrier_wait(empty(nth), lap ^ 1);
			if (lane_id() == 0) {
				*ticket = atomicAdd(&queue.head->tickets, 1U);
				mbarrier_arrive(full(nth));
			}
		}
		__syncwarp();
		mbarrier_wait(full(nth), lap);

		const uint32_t drawn = *ticket;

		release(empty(nth));
		return drawn;
	}
};

/* Calls visit(second, work, matrix), unless the ticket's tile is empty or is left to another launch; `second` says
 * which GEMM it belongs to. Returns false for a ticket beyond the last. */
template <typename S, typename Visit>
DEVICE bool visit_ticket(const hopper_params &h, uint32_t tiles, uint32_t ticket, Visit visit)
{
	const uint32_t across = blocks_across<S>(h.gemms[0]), both = across + blocks_across<S>(h.gemms[1]);

	if (ticket >= tiles * both)
		return false;

	const uint32_t first = ticket / (h.wave_tiles * both) * h.wave_tiles;
	const uint32_t count = smaller(h.wave_tiles, tiles - first), within = ticket - first * both;
	const bool second = within >= count * across;
	const gemm_params &p = h.gemms[second];
	const Work work = find_work<S>(p, first, count, within - second * count * across);

	if (work.tile.count && p.matrices[work.tile.expert].layout == S::LAYOUT)
		visit(second, work, p.matrices[work.tile.expert]);
	return true;
}

template <typename S, typename Visit>
DEVICE void for_each_tile(const hopper_params &h, Visit visit)
{
	const bool fused = h.queue.head;
	const uint32_t tiles = fused ? h.queue.head->tiles : h.gemms[0].tokens.n_tiles;

#pragma unroll 1
	for (uint32_t nth = 0;; nth++) {
		const uint32_t ticket =
			fused ? Tickets<S>{ h.stages }.draw(h.queue, nth) : blockIdx.x + nth * gridDim.x;

		if (!visit_ticket<S>(h, tiles, ticket, visit))
			return;
	}
}

/* For a consumer of the first GEMM that has completed a part of the second's input, after a barrier that follows its
 * stores. A part is its own columns or, if they are rounded, a span. */
DEVICE void announce_tile(const hopper_params &h, const Work &work)
{
	if (h.queue.head && group_thread() == 0)
		count_up(&h.queue.finished[work.tile_number]);
}

/* For each warp of the producer, before it copies the second GEMM's tokens. */
template <typename S>
DEVICE void await_first_gemm(const hopper_params &h, const Work &work)
{
	const uint32_t parts = h.rounding.transforms ? h.queue.spans : S::CONSUMERS * blocks_across<S>(h.gemms[0]);

	await_count(&h.queue.finished[work.tile_number], parts);
}
