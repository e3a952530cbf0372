/* A consumer's main loop: for floats, for codes that it decodes to BF16, and for FP8.
 *
 * A stage needs a proxy fence for two reasons. Its tokens come by cp.async, so a fence must precede the first wgmma.
 * Codes and scales are read by ordinary loads, so a fence must follow the last of those, or the bulk copy that refills
 * the stage could overtake it. Each loop places one fence a stage so that it does both.
 *
 * S is the shape of the tile, and W that of the sums, which cover only as many tokens as the instruction takes.
 */
#pragma once

#include "kernels/cuda/descriptor.h"
#include "kernels/cuda/hopper_shape.cuh"
#include "kernels/cuda/scalings.cuh"

/* `offset` is a multiple of 16. Adding it to the low word alone spares a carry. */
DEVICE uint64_t descriptor_at(uint32_t stage, uint32_t offset)
{
	const uint64_t first = SWIZZLED_DESCRIPTOR(shared_address(shared_memory()));

	return first >> 32 << 32 | ((uint32_t)first + stage / 16 + offset / 16);
}

template <typename S>
DEVICE uint64_t token_descriptor(StagedTile tile, uint32_t step)
{
	return descriptor_at(tile.stage + tile.number * S::LINE_BYTES,
			     S::TOKENS_OFFSET + step * (PACK_ROW_BYTES / K_STEPS));
}

template <typename S>
DEVICE void await_stage(const Ring<S> &ring)
{
	mbarrier_wait(ring.full(), ring.lap);
}

/* ---- Floats ---- */

/* One stage's instructions are queued before the last one's are waited for, so the tensor cores never drain. */
template <typename W, typename S>
DEVICE void multiply_floats(Sums<W> &sums, Ring<S> &ring, const Consumer<S> &own, const gemm_params &p)
{
	uint32_t last_empty = 0;

	wgmma_pin(sums.value[0]);
#pragma unroll 1
	for (uint32_t k = 0; k < p.k_tiles; k++, ring.advance()) {
		await_stage(ring);
		fence_proxy_async();
		wgmma_fence();
#pragma unroll
		for (uint32_t step = 0; step < K_STEPS; step++) {
			const uint64_t weights =
				descriptor_at(ring.offset() + own.number * S::WEIGHT_BYTES, step * FRAGMENT * 2);
			const uint64_t tokens = token_descriptor<S>({ ring.offset(), 0 }, step);

			if constexpr (S::DTYPE == DTYPE_BF16)
				wgmma_bf16(sums.value[0], weights, tokens, true);
			else
				wgmma_f16(sums.value[0], weights, tokens, true);
		}
		wgmma_commit();
		wgmma_wait<1>();
		if (k > 0)
			release(last_empty);
		last_empty = ring.empty();
	}
	wgmma_wait<0>();
	wgmma_pin(sums.value[0]);
	release(last_empty);
}

/* ---- Codes ---- */

/* What the tensor cores add to: the products with the codes and, with offsets, those with ones. */
template <typename W, typename G>
struct Products {
	Sums<W> terms[G::TERMS];
	uint32_t ones[4];
};

/* Starts the instructions for group `number` of a tile. They overwrite the products unless they `add`. */
template <typename W, typename S, typename G>
DEVICE void start_group(Products<W, G> &to, const Group<S, G> &group, StagedTile tile, uint32_t number, bool add)
{
#pragma unroll
	for (Sums<W> &term : to.terms)
		wgmma_pin(term.value[0]);
	wgmma_fence();
#pragma unroll
	for (uint32_t step = 0; step < G::STEPS; step++) {
		const uint64_t tokens = token_descriptor<S>(tile, number * G::STEPS + step);

		wgmma_bf16(to.terms[0].value[0], group.fragments[step][0], tokens, add || step > 0);
		if constexpr (G::TERMS == 2)
			wgmma_bf16(to.terms[1].value[0], to.ones, tokens, add || step > 0);
	}
	wgmma_commit();
}

/* Waits for those, once the next group has been decoded. */
template <typename W, typename S, typename G>
DEVICE void await_group(Products<W, G> &products, Group<S, G> &next)
{
#pragma unroll
	for (uint32_t step = 0; step < G::STEPS; step++)
		wgmma_pin(next.fragments[step][0]);
	wgmma_wait<0>();
#pragma unroll
	for (Sums<W> &term : products.terms)
		wgmma_pin(term.value[0]);
}

/* What a consumer carries from group to group. */
template <typename W, typename S, typename G>
struct CodePipeline {
	Products<W, G> products;
	Group<S, G> even, odd; /* If one were copied to the other, ptxas would wait for each wgmma. */
	uint32_t k_tiles, promotion_mask;
};

/* Returns the tile after `tile`. The ring is a stage ahead already. If the tile starts that stage, this waits for
 * it, and fences for both stages. */
template <typename S>
DEVICE StagedTile next_tile(const Ring<S> &ring, StagedTile tile)
{
	if (tile.number + 1 < S::K_TILES)
		return { tile.stage, tile.number + 1 };
	await_stage(ring);
	fence_proxy_async();
	return { ring.offset(), 0 };
}

/* Multiplies tile k, whose first group has been decoded, and decodes the first group of the next. */
template <typename W, typename S, typename G>
DEVICE void multiply_tile(Sums<W> &sums, CodePipeline<W, S, G> &at, const Ring<S> &ring, const gemm_params &p,
			  const device_matrix &matrix, StagedTile tile, uint32_t k)
{
	constexpr bool EVERY = G::PROMOTION == PROMOTED_EVERY_GROUP, SPANS = G::PROMOTION == PROMOTED_AFTER_SPANS;
	const bool more = k + 1 < at.k_tiles, ends_span = SPANS && (((k + 1) & at.promotion_mask) == 0 || !more);

#pragma unroll 1
	for (uint32_t number = 0; number < G::PER_TILE; number += 2) {
		const bool last = number + 2 == G::PER_TILE;

		start_group(at.products, at.even, tile, number, SPANS ? (k & at.promotion_mask) != 0 : !EVERY);
		load_group(at.odd, matrix, tile, number + 1);
		await_group(at.products, at.odd);
		if (EVERY)
			promote(sums, at.products.terms, at.even, p, tile.stage);

		start_group(at.products, at.odd, tile, number + 1, !EVERY);
		if (ends_span)
			load_span_factors(at.odd, matrix, tile);
		if (more || !last)
			load_group(at.even, matrix, last ? next_tile(ring, tile) : tile, (number + 2) % G::PER_TILE);
		await_group(at.products, at.even);
		if (EVERY || ends_span)
			promote(sums, at.products.terms, at.odd, p, tile.stage);
	}
}

/* Each group is decoded into the register operand while the tensor cores work on the one before it. While one consumer
 * promotes, the other has them. A stage is unrolled only where there is no promotion to repeat. */
template <typename G, typename W, typename S>
DEVICE void multiply_codes(Sums<W> &sums, Ring<S> &ring, const gemm_params &p, const device_matrix &matrix)
{
	constexpr uint32_t ONES = BF16_POWER<0>;
	[[maybe_unused]] constexpr uint32_t UNROLL = G::PROMOTION == PROMOTED_NEVER ? S::K_TILES : 1;
	CodePipeline<W, S, G> at = {
		{ {}, { ONES, ONES, ONES, ONES } }, {}, {}, p.k_tiles, promotion_mask<G>(p, matrix)
	};
	uint32_t empty = 0;

	await_stage(ring);
	fence_proxy_async();
	load_group(at.even, matrix, { ring.offset(), 0 }, 0);
#pragma unroll 1
	for (uint32_t k = 0; k < at.k_tiles; k += S::K_TILES) {
		const uint32_t stage = ring.offset();

		empty = ring.empty();
		ring.advance();
#pragma unroll UNROLL
		for (uint32_t i = 0; i < S::K_TILES; i++)
			if (i == 0 || k + i < at.k_tiles)
				multiply_tile(sums, at, ring, p, matrix, { stage, i }, k + i);
		if (k + S::K_TILES < at.k_tiles)
			release(empty);
	}
	fence_proxy_async();
	release(empty);
	if (G::PROMOTION == PROMOTED_NEVER)
		sums = at.products.terms[0];
}

/* ---- FP8 ---- */

/* For a warp whose rows have just two scales. It multiplies each token's scale by both, into a table of its own, so
 * that a sum needs only one multiply-add. An entry serves the four sums of a block. */
template <typename W, typename S>
DEVICE void tabulate_factors(float4 *table, uint32_t stage, float2 of_rows)
{
	const float2 *scales = (const float2 *)(shared_memory() + stage + S::TOKEN_SCALES_OFFSET);

#pragma unroll
	for (uint32_t first = 0; first < W::WARP_TOKENS / 2; first += WARP_LANES) {
		const uint32_t pair = first + lane_id();

		if (pair < W::WARP_TOKENS / 2) {
			const float2 of_tokens = scales[pair];

			table[pair] = { of_tokens.x * of_rows.x, of_tokens.y * of_rows.x, of_tokens.x * of_rows.y,
					of_tokens.y * of_rows.y };
		}
	}
	__syncwarp();
}

template <bool UNIFORM, typename W, typename S>
DEVICE void promote_fp8(Sums<W> &sums, const Sums<W> &products, const float4 *table, uint32_t stage, float2 of_rows)
{
	sums.each_block([&](uint32_t, uint32_t j) {
		const float(&product)[4] = products.value[0][j];
		float(&to)[4] = sums.value[0][j];
		const float2 of_tokens = UNIFORM ? float2{} : token_scales_of<S>(stage)[4 * j];
		const float4 factors = UNIFORM ? table[4 * j + lane_in_quad()]
					       : float4{ of_tokens.x * of_rows.x, of_tokens.y * of_rows.x,
							 of_tokens.x * of_rows.y, of_tokens.y * of_rows.y };

		to[0] = fmaf(product[0], factors.x, to[0]);
		to[1] = fmaf(product[1], factors.y, to[1]);
		to[2] = fmaf(product[2], factors.z, to[2]);
		to[3] = fmaf(product[3], factors.w, to[3]);
	});
}

/* A stage's second tile may lie beyond the matrix, and then counts as zeros. */
template <typename S>
DEVICE void load_fp8(uint32_t (&weights)[K_STEPS][4], const device_matrix &matrix, uint32_t stage, uint32_t tiles)
{
#pragma unroll
	for (uint32_t step = 0; step < K_STEPS; step++) {
		const uint4 codes =
			step < 2 || tiles > 1 ? load_codes<S>({ stage, step / 2 }, matrix, 0, step % 2 * 2) : uint4{};

		weights[step][0] = codes.x;
		weights[step][1] = codes.y;
		weights[step][2] = codes.z;
		weights[step][3] = codes.w;
	}
}

/* The codes go to the tensor cores as they lie. Those keep only 13 bits of a sum of FP8 products, so each stage's 128
 * values of K start afresh, and are promoted to F32 with their scales. The tables borrow the room for results. */
template <bool UNIFORM, typename W, typename S>
DEVICE void multiply_fp8(Sums<W> &sums, Ring<S> &ring, const Consumer<S> &own, const gemm_params &p,
			 const device_matrix &matrix)
{
	float4 *table = (float4 *)own.results + group_warp() * (S::TOKENS / 2);
	const uint32_t k_tiles = p.k_tiles;
	Sums<W> products = {};

	static_assert(GEMM_WARPS * sizeof(float4[S::TOKENS / 2]) <= S::RESULT_BYTES);
#pragma unroll 1
	for (uint32_t k = 0; k < k_tiles; k += S::K_TILES, ring.advance()) {
		const uint32_t stage = ring.offset();
		uint32_t weights[K_STEPS][4];
		float2 of_rows[1];

		await_stage(ring);
		load_fp8<S>(weights, matrix, stage, k_tiles - k);
		load_scales(of_rows, matrix.format, record_of<S>({ stage, 0 }, 0, 0, 0), UNIFORM ? 0 : first_pair<S>(),
			    0);
		fence_proxy_async();

		wgmma_pin(products.value[0]);
		wgmma_fence();
#pragma unroll
		for (uint32_t step = 0; step < K_STEPS; step++)
			wgmma_e4m3(products.value[0], weights[step], token_descriptor<S>({ stage, 0 }, step), step > 0);
		wgmma_commit();
		if constexpr (UNIFORM)
			tabulate_factors<W, S>(table, stage, of_rows[0]);
		wgmma_wait<0>();
		wgmma_pin(products.value[0]);
		promote_fp8<UNIFORM, W, S>(sums, products, table, stage, of_rows[0]);
		release(ring.empty());
	}
	if constexpr (UNIFORM)
		own.synchronize();
}

/* ---- The choice of a loop ---- */

template <uint32_t TOKENS>
struct Width {
	static constexpr uint32_t BANDS = 1, WARP_TOKENS = TOKENS;
};

/* Calls multiply() with the first of the sums: those for the least multiple of STEP that holds the tile's tokens. A
 * token's sums do not depend on the instruction's N. */
template <uint32_t STEP, uint32_t TOKENS = STEP, typename S, typename Multiply>
DEVICE void with_width(Sums<S> &sums, uint32_t tokens, Multiply multiply)
{
	if constexpr (TOKENS < S::TOKENS)
		if (tokens > TOKENS)
			return with_width<STEP, TOKENS + STEP>(sums, tokens, multiply);

	multiply((Sums<Width<(TOKENS < S::TOKENS ? TOKENS : S::TOKENS)>> &)sums);
}

/* Under 64 tokens, decoding takes longer than the instruction, so codes gain nothing from a smaller N. */
constexpr uint32_t FLOAT_WIDTH_STEP = 32, CODE_WIDTH_STEP = 64;

/* Each N is another copy of a loop, and those that promote most take longest to compile. */
template <typename G>
constexpr bool NARROWS = G::FOLDED ? !G::ROUNDED : G::PROMOTION == PROMOTED_AFTER_SPANS;

template <typename S>
DEVICE void multiply(Sums<S> &sums, Ring<S> &ring, const Consumer<S> &own, const gemm_params &p, uint32_t tokens,
		     const device_matrix &matrix)
{
	if constexpr (S::FP8) {
		if (matrix.uniform)
			with_width<FLOAT_WIDTH_STEP>(sums, tokens, [&](auto &part) INLINED {
				multiply_fp8<true>(part, ring, own, p, matrix);
			});
		else
			with_width<CODE_WIDTH_STEP>(sums, tokens, [&](auto &part) INLINED {
				multiply_fp8<false>(part, ring, own, p, matrix);
			});
	} else if constexpr (S::QUANTIZED) {
		with_scaling<S::LAYOUT>(matrix.scaling, [&](auto shape) INLINED {
			using G = decltype(shape);

			with_width<NARROWS<G> ? CODE_WIDTH_STEP : S::TOKENS>(
				sums, tokens, [&](auto &part) INLINED { multiply_codes<G>(part, ring, p, matrix); });
		});
	} else {
		with_width<FLOAT_WIDTH_STEP>(sums, tokens,
					     [&](auto &part) INLINED { multiply_floats(part, ring, own, p); });
	}
}
