/* How a block of hopper.cu divides its shared memory:
 *
 *	| stage 0 | stage 1 | ... | results of each consumer | tickets | full, empty | full, empty | ... |
 */
#pragma once

#include <ptx_sm90.cuh>

#include "kernels/cuda/gemm_steps.cuh"

template <enum layout LAYOUT, int TOKENS, int CONSUMERS_>
struct HopperShape : TileShape<LAYOUT, TOKENS, CONSUMERS_ * PACK_TILE, CONSUMERS_ * GEMM_WARPS, 1> {
	static constexpr uint32_t CONSUMERS = CONSUMERS_, STAGE_BYTES = HOPPER_STAGE_BYTES(LAYOUT, TOKENS, CONSUMERS);

	/* A stage: each consumer's weights, the tokens, each consumer's scales, and for FP8 the tokens' scales. */
	static constexpr bool FP8 = LAYOUT == LAYOUT_FP8;
	static constexpr uint32_t K_TILES = HOPPER_K_TILES(LAYOUT);
	static constexpr uint32_t WEIGHT_BYTES = K_TILES * PACK_TILE_BYTES(LAYOUT_BITS(LAYOUT));
	static constexpr uint32_t SCALE_BYTES = FP8 ? sizeof(float[PACK_TILE]) : PACK_MAX_SCALE_BYTES;
	static constexpr uint32_t TOKENS_OFFSET = CONSUMERS * WEIGHT_BYTES;
	static constexpr uint32_t SCALES_OFFSET = TOKENS_OFFSET + TOKENS * PACK_ROW_BYTES;
	static constexpr uint32_t TOKEN_SCALES_OFFSET = SCALES_OFFSET + CONSUMERS * SCALE_BYTES;

	/* What a consumer's epilogue takes at a time. */
	using Piece = TileShape<LAYOUT, HOPPER_PIECE_TOKENS(TOKENS), PACK_TILE, GEMM_WARPS, 1>;
	static constexpr uint32_t RESULT_BYTES = HOPPER_RESULT_BYTES(TOKENS);

	static_assert(RESULT_BYTES == sizeof(float) * Piece::TOKENS * Piece::RESULT_PITCH);
	static_assert(!FP8 || TOKEN_SCALES_OFFSET + sizeof(float[TOKENS]) <= STAGE_BYTES);

	__device__ __forceinline__ static uint32_t tickets_offset(uint32_t stages)
	{
		return stages * STAGE_BYTES + CONSUMERS * RESULT_BYTES;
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
