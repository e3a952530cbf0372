/* How a GEMM's block is divided among its warps, and what its main loop hands to its epilogue. */
#pragma once

#include "kernels/cuda/tokens.cuh"

constexpr uint32_t GEMM_WARPS = GEMM_THREADS / WARP_LANES;

/* A warpgroup is GEMM_THREADS threads. A block of gemm.cu is one. */
DEVICE uint32_t group_thread()
{
	return threadIdx.x % GEMM_THREADS;
}

DEVICE uint32_t group_warp()
{
	return warp_id() % GEMM_WARPS;
}

template <enum layout LAYOUT_, int TOKENS_, int ROWS_, int WARPS_DOWN_, int WARPS_ACROSS_, int K_TILES_ = 1>
struct TileShape {
	static constexpr enum layout LAYOUT = LAYOUT_;
	static constexpr enum dtype DTYPE = LAYOUT == LAYOUT_F16 ? DTYPE_F16 : DTYPE_BF16;
	static constexpr bool QUANTIZED = LAYOUT_IS_QUANTIZED(LAYOUT), GGUF = LAYOUT == LAYOUT_GGUF;
	static constexpr bool FP8 = LAYOUT == LAYOUT_FP8;

	static constexpr uint32_t TOKENS = TOKENS_, ROWS = ROWS_, WARPS_DOWN = WARPS_DOWN_,
				  WARPS_ACROSS = WARPS_ACROSS_;
	static constexpr uint32_t WARP_ROWS = ROWS / WARPS_DOWN, WARP_TOKENS = TOKENS / WARPS_ACROSS;
	static constexpr uint32_t BANDS = WARP_ROWS / FRAGMENT; /* of a warp */

	static constexpr uint32_t WEIGHT_TILES = ROWS / PACK_TILE, TILE_BYTES = PACK_TILE_BYTES(LAYOUT_BITS(LAYOUT));
	static constexpr uint32_t RESULT_PITCH = RESULT_PITCH_OF(ROWS);

	/* A stage has the weights for each tile of rows, the tokens' lines of 128 bytes, the scales for each tile of
	 * rows, and the tokens' scales. */
	static constexpr uint32_t K_TILES = K_TILES_, TOKEN_LINES = FP8 ? 1 : K_TILES;
	static constexpr uint32_t WEIGHT_BYTES = K_TILES * TILE_BYTES, LINE_BYTES = TOKENS * PACK_ROW_BYTES;
	static constexpr uint32_t SCALE_BYTES = FP8 ? sizeof(float[PACK_TILE]) : K_TILES * PACK_MAX_SCALE_BYTES;
	static constexpr uint32_t TOKENS_OFFSET = WEIGHT_TILES * WEIGHT_BYTES;
	static constexpr uint32_t SCALES_OFFSET = TOKENS_OFFSET + TOKEN_LINES * LINE_BYTES;
	static constexpr uint32_t TOKEN_SCALES_OFFSET = SCALES_OFFSET + WEIGHT_TILES * SCALE_BYTES;

	static_assert(K_TILES * PACK_TILE <= 1 << INPUT_SPAN_SHIFT, "a token has one scale in a stage");
	static_assert(ROWS % PACK_TILE == 0 && WARP_ROWS % FRAGMENT == 0 && WARP_TOKENS % FRAGMENT == 0);
	static_assert(PACK_TILE % WARP_ROWS == 0, "a warp's rows lie in one tile");
};

/* Returns the size of a tile in global memory. */
template <typename S>
DEVICE uint32_t tile_bytes(const device_matrix &matrix)
{
	return S::GGUF ? matrix.gguf.tile_bytes : S::TILE_BYTES;
}

struct Work {
	token_tile tile;
	uint32_t first_row; /* of the packed weights */
	uint32_t tile_number;
};

/* value[i][j][r] is of row 16i + quad_id() + 8(r / 2) and token 8j + 2 lane_in_quad() + r % 2, within the warp's. */
template <typename S>
struct Sums {
	float value[S::BANDS][S::WARP_TOKENS / 8][4];

	template <typename Visit>
	__device__ __forceinline__ static void each_block(Visit visit)
	{
#pragma unroll
		for (uint32_t i = 0; i < S::BANDS; i++)
#pragma unroll
			for (uint32_t j = 0; j < S::WARP_TOKENS / 8; j++)
				visit(i, j);
	}

	template <typename Visit>
	__device__ __forceinline__ static void each(Visit visit)
	{
		each_block([&](uint32_t i, uint32_t j) {
#pragma unroll
			for (uint32_t r = 0; r < 4; r++)
				visit(i, j, r);
		});
	}
};

template <typename S>
DEVICE uint32_t warp_first_row()
{
	return warp_id() % S::WARPS_DOWN * S::WARP_ROWS;
}

template <typename S>
DEVICE uint32_t warp_first_token()
{
	return warp_id() / S::WARPS_DOWN % S::WARPS_ACROSS * S::WARP_TOKENS;
}
