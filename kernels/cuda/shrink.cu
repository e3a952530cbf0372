/* The first half of the adapters' updates, A x. The GEMM's epilogue does the second.
 *
 * A block takes 16 tokens (the instruction's A operand) and 16 rows of A. Its warps take turns along K, and their sums
 * meet in shared memory in a fixed order. Both operands come straight from global memory, 16 bytes to a lane: that
 * permutes K, but alike for both.
 */
#include "kernels/cuda/tokens.cuh"

constexpr uint32_t SHRINK_WARPS = SHRINK_THREADS / WARP_LANES;

/* A lane's share of 16 tokens by 16 ranks, as two instructions leave it. */
struct Shrunk {
	float value[2][4];
};

/* Rows `quad_id()` and 8 further on, of each operand. */
struct Operands {
	const uint4 *tokens[2], *ranks[2];
};

DEVICE Shrunk warp_products(const shrink_params &p, const Operands &from)
{
	constexpr uint32_t TILE_VECTORS = PACK_ROW_BYTES / sizeof(uint4);
	Shrunk sums = {};

#pragma unroll 4
	for (uint32_t k = warp_id() * 4; k < p.k_tiles * TILE_VECTORS; k += SHRINK_WARPS * 4) {
		const uint32_t own = k + lane_in_quad();
		const uint4 upper = __ldg(from.tokens[0] + own), lower = __ldg(from.tokens[1] + own);
		const uint4 ranks[2] = { __ldg(from.ranks[0] + own), __ldg(from.ranks[1] + own) };

#pragma unroll
		for (uint32_t i = 0; i < 2; i++) {
			mma(p.compute, sums.value[i], { upper.x, lower.x, upper.y, lower.y }, ranks[i].x, ranks[i].y);
			mma(p.compute, sums.value[i], { upper.z, lower.z, upper.w, lower.w }, ranks[i].z, ranks[i].w);
		}
	}
	return sums;
}

/* Each token keeps the products of its own adapter. Returns whether any has some. */
DEVICE bool shrink(Shrunk &kept, const shrink_params &p, const token_tile &fragment, uint32_t target,
		   uint32_t first_rank)
{
	Operands from;
	bool any = false;

#pragma unroll
	for (uint32_t i = 0; i < 2; i++) {
		const uint64_t row = input_row(p.tokens, p.input, place_of(fragment, quad_id() + 8 * i));

		from.tokens[i] = (const uint4 *)(p.input.values + row * p.input.pitch);
	}
	for_each_update(p.tokens, p.updates, fragment, target, [&](const Update &update, float, uint32_t members) {
		if (first_rank >= update.rank)
			return;
#pragma unroll
		for (uint32_t i = 0; i < 2; i++) {
			const uint64_t row = (uint64_t)fragment.expert * update.rank + first_rank + quad_id() + 8 * i;

			from.ranks[i] = (const uint4 *)(update.a + row * p.k_tiles * PACK_TILE);
		}

		const Shrunk sums = warp_products(p, from);

#pragma unroll
		for (uint32_t i = 0; i < 8; i++)
			if (members >> (quad_id() + i % 4 / 2 * 8) & 1)
				kept.value[i / 4][i % 4] = sums.value[i / 4][i % 4];
		any = true;
	});
	return any;
}

extern "C" __global__ void __launch_bounds__(SHRINK_THREADS, 2) moe_shrink(const shrink_params p)
{
	await_turn();

	static_assert(SHRINK_THREADS == FRAGMENT * FRAGMENT, "a thread adds up one result");
	const uint32_t rank_blocks = p.rank / FRAGMENT, first_rank = blockIdx.x % rank_blocks * FRAGMENT;
	const uint32_t target = p.updates.target + blockIdx.x / rank_blocks % p.parts;
	const uint32_t index = blockIdx.x / rank_blocks / p.parts, per_tile = p.tokens.tile_tokens / FRAGMENT;
	const token_tile tile = tile_at(p.tokens, index / per_tile);
	const uint32_t first_token = index % per_tile * FRAGMENT;

	if (first_token >= tile.count)
		return;

	const token_tile fragment = fragment_of(tile, first_token);
	float(*of_warp)[FRAGMENT][FRAGMENT] = (float(*)[FRAGMENT][FRAGMENT])shared_memory();
	Shrunk own = {};

	if (!shrink(own, p, fragment, target, first_rank))
		return;
#pragma unroll
	for (uint32_t i = 0; i < 8; i++)
		of_warp[warp_id()][quad_id() + i % 4 / 2 * 8][i / 4 * 8 + lane_in_quad() * 2 + i % 2] =
			own.value[i / 4][i % 4];
	__syncthreads();

	const uint32_t token = threadIdx.x / FRAGMENT, rank = threadIdx.x % FRAGMENT;
	float sum = 0.0F;

	if (token >= fragment.count)
		return;
#pragma unroll
	for (uint32_t warp = 0; warp < SHRINK_WARPS; warp++)
		sum += of_warp[warp][token][rank];
	shrunk_input(p.updates, fragment.first + token, target)[first_rank + rank] = narrow(sum, p.compute);
}
