/* How a block of hopper.cu divides its shared memory:
 *
 *	| stage 0 | stage 1 | ... | results of each consumer | tickets | full, empty | full, empty | ... |
 */
#pragma once

#include <ptx_sm90.cuh>

#include "kernels/cuda/gemm_steps.cuh"

/* For a value on which a warp agrees. The shuffle tells the compiler so, which lets it keep what follows from the value
 * in uniform registers: the ring, and the descriptors that wgmma takes only from there. */
DEVICE uint32_t agreed(uint32_t value)
{
	return __shfl_sync(ALL_LANES, value, 0);
}

template <enum layout LAYOUT, int TOKENS, int CONSUMERS_>
struct HopperShape
    : TileShape<LAYOUT, TOKENS, CONSUMERS_ * PACK_TILE, CONSUMERS_ * GEMM_WARPS, 1, HOPPER_K_TILES(LAYOUT, TOKENS)> {
	static constexpr uint32_t CONSUMERS = CONSUMERS_, STAGE_BYTES = HOPPER_STAGE_BYTES(LAYOUT, TOKENS, CONSUMERS);

	/* Each consumer's weights, and any scales, are a stream of bulk copies, for which a warp of the producer cares.
	 */
	static constexpr uint32_t STREAMS = CONSUMERS * (1 + LAYOUT_IS_QUANTIZED(LAYOUT));

	/* What a consumer's epilogue takes at a time. */
	using PieceShape = TileShape<LAYOUT, HOPPER_PIECE_TOKENS(TOKENS), PACK_TILE, GEMM_WARPS, 1>;
	static constexpr uint32_t RESULT_BYTES = HOPPER_RESULT_BYTES(TOKENS);

	static_assert(RESULT_BYTES == sizeof(float) * PieceShape::TOKENS * PieceShape::RESULT_PITCH);
	static_assert(!HopperShape::QUANTIZED ||
		      HopperShape::TOKEN_SCALES_OFFSET + sizeof(float[TOKENS]) <= STAGE_BYTES);
	static_assert(STREAMS <= GEMM_WARPS);

	__device__ __forceinline__ static uint32_t tickets_offset(uint32_t stages)
	{
		return stages * STAGE_BYTES + CONSUMERS * RESULT_BYTES;
	}
};

/* A consumer's own: its number, its room for results, and a barrier for its threads. */
template <typename S>
struct Consumer {
	uint32_t number;
	float *results;

	__device__ __forceinline__ void synchronize() const
	{
		named_barrier(1 + number, GEMM_THREADS);
	}
};

/* One side's place in the ring. */
template <typename S>
struct Ring {
	uint32_t stages, stage, lap;

	__device__ __forceinline__ uint32_t offset() const
	{
		return stage * S::STAGE_BYTES;
	}

	__device__ __forceinline__ uint32_t full() const
	{
		return shared_address(shared_memory()) + S::tickets_offset(stages) +
		       HOPPER_TICKETS * HOPPER_TICKET_BYTES + stage * HOPPER_BARRIER_BYTES;
	}

	__device__ __forceinline__ uint32_t empty() const
	{
		return full() + HOPPER_BARRIER_BYTES / 2;
	}

	__device__ __forceinline__ void advance()
	{
		if (++stage == stages) {
			stage = 0;
			lap ^= 1;
		}
	}
};

/* For a whole warp, which has finished reading what the barrier guards. */
DEVICE void release(uint32_t empty)
{
	__syncwarp();
	if (lane_id() == 0)
		mbarrier_arrive(empty);
}
