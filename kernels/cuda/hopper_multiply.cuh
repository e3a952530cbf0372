/* A consumer's main loop: for floats, for codes that it decodes to BF16, for LAYOUT_GGUF and for FP8.
 *
 * A stage needs a proxy fence for two reasons. Its tokens come by cp.async, so a fence must precede the first wgmma.
 * Codes and scales are read by ordinary loads, so a fence must follow the last of those, or the bulk copy that refills
 * the stage could overtake it. One fence does both where all the loads come first.
 */
#pragma once

#include "kernels/cuda/descriptor.h"
#include "kernels/cuda/gguf.cuh"
#include "kernels/cuda/hopper_shape.cuh"

template <typename S>
DEVICE uint64_t token_descriptor(uint32_t stage, uint32_t step)
{
	return SWIZZLED_DESCRIPTOR(stage + S::TOKENS_OFFSET + step * (PACK_ROW_BYTES / K_STEPS));
}

template <typename S, typename Weights>
DEVICE void wgmma(Sums<S> &sums, const Weights &weights, uint32_t stage, uint32_t step)
{
	const uint64_t tokens = token_descriptor<S>(stage, step);

	if constexpr (S::DTYPE == DTYPE_BF16)
		wgmma_bf16(sums.value[0], weights, tokens);
	else
		wgmma_f16(sums.value[0], weights, tokens);
}

/* Returns the stage's address. */
template <typename S>
DEVICE uint32_t await_stage(const Ring<S> &ring)
{
	mbarrier_wait(ring.full(), ring.lap);
	return shared_address(shared_memory()) + ring.offset();
}

/* One stage's instructions are queued before the last one's are waited for, so the tensor cores never drain. */
template <typename S>
DEVICE void multiply_floats(Sums<S> &sums, Ring<S> &ring, const gemm_params &p)
{
	uint32_t last_empty = 0;

	wgmma_pin(sums.value[0]);
#pragma unroll 1
	for (uint32_t k = 0; k < p.k_tiles; k++, ring.advance()) {
		const uint32_t stage = await_stage(ring), weights = stage + group_id() * S::TILE_BYTES;

		fence_proxy_async();
		wgmma_fence();
#pragma unroll
		for (uint32_t step = 0; step < K_STEPS; step++)
			wgmma(sums, SWIZZLED_DESCRIPTOR(weights + step * FRAGMENT * 2), stage, step);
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

/* Codes are decoded into the register operand, RUN steps at a time: up to where a scale may end. While one consumer
 * decodes and promotes, the other has the tensor cores. */
template <uint32_t RUN, typename S>
DEVICE void multiply_codes(Sums<S> &sums, Ring<S> &ring, const gemm_params &p, const Work &work, Decoder<S> &decoder)
{
#pragma unroll 1
	for (uint32_t k = 0; k < p.k_tiles; k++, ring.advance()) {
		const uint32_t stage = await_stage(ring);

#pragma unroll
		for (uint32_t first = 0; first < K_STEPS; first += RUN) {
			Weights<S> weights[RUN] = {};

#pragma unroll
			for (uint32_t i = 0; i < RUN; i++)
				decode_weights(weights[i], decoder, p, shared_memory() + ring.offset(),
					       { k, first + i });
			if (first == 0 || first + RUN == K_STEPS)
				fence_proxy_async();
			wgmma_pin(decoder.unscaled.value[0]);
			wgmma_fence();
#pragma unroll
			for (uint32_t i = 0; i < RUN; i++)
				wgmma(decoder.unscaled, weights[i].fragments[0], stage, first + i);
			wgmma_commit();
			wgmma_wait<0>();
			wgmma_pin(decoder.unscaled.value[0]);
			if (first + RUN == K_STEPS)
				release(ring.empty());
			promote_if_due(sums, decoder, weights[RUN - 1], p, work, { k, first + RUN - 1 });
		}
	}
}

/* Multiplies group `number` of a tile by all of the tokens. */
template <typename S, typename G>
DEVICE void multiply_group(Sums<S> &sums, const Group<S, G> &group, uint32_t stage, uint32_t number)
{
	const uint32_t ones[] = { BF16_POWER<0>, BF16_POWER<0>, BF16_POWER<0>, BF16_POWER<0> };
	Sums<S> products[G::TERMS] = {};

#pragma unroll
	for (Sums<S> &product : products)
		wgmma_pin(product.value[0]);
	wgmma_fence();
#pragma unroll
	for (uint32_t step = 0; step < G::STEPS; step++) {
		wgmma(products[0], group.fragments[0][step], stage, number * G::STEPS + step);
		if constexpr (G::TERMS == 2)
			wgmma(products[1], ones, stage, number * G::STEPS + step);
	}
	wgmma_commit();
	wgmma_wait<0>();
#pragma unroll
	for (uint32_t term = 0; term < G::TERMS; term++) {
		wgmma_pin(products[term].value[0]);
#pragma unroll
		for (uint32_t j = 0; j < S::TOKENS / 8; j++)
			add_term(sums.value[0][j], products[term].value[0][j], group.factors[0][term]);
	}
}

template <typename G, typename S>
DEVICE void multiply_gguf(Sums<S> &sums, Ring<S> &ring, const gemm_params &p, const gguf_format &format)
{
#pragma unroll 1
	for (uint32_t k = 0; k < p.k_tiles; k++, ring.advance()) {
		const uint32_t stage = await_stage(ring);

#pragma unroll 1
		for (uint32_t number = 0; number < G::PER_TILE; number++) {
			const Group<S, G> group = load_group<S, G>(format, shared_memory() + ring.offset(), number);

			if (number == 0 || number + 1 == G::PER_TILE)
				fence_proxy_async();
			multiply_group(sums, group, stage, number);
		}
		release(ring.empty());
	}
}

/* The codes go to the tensor cores as they lie. Those keep only 13 bits of a sum of FP8 products, so each stage's 128
 * values of K start afresh, and are promoted to F32 with their scales. */
template <typename S>
DEVICE void multiply_fp8(Sums<S> &sums, Ring<S> &ring, const gemm_params &p, const scale_format &format)
{
	constexpr uint32_t TILE_STEPS = K_STEPS / S::K_TILES, TILE_VECTORS = S::TILE_BYTES / sizeof(uint4);
	Sums<S> unscaled = {};

#pragma unroll 1
	for (uint32_t k = 0; k < p.k_tiles; k += S::K_TILES, ring.advance()) {
		const uint32_t stage = await_stage(ring);
		const uint8_t *bytes = shared_memory() + ring.offset();
		const uint4 *codes = (const uint4 *)(bytes + group_id() * S::WEIGHT_BYTES) +
				     group_warp() * TILE_STEPS * WARP_LANES + lane_id();
		uint4 weights[K_STEPS] = {};
		float2 of_rows[1], of_tokens[S::TOKENS / 8];

#pragma unroll
		for (uint32_t step = 0; step < K_STEPS; step++)
			if (k + step / TILE_STEPS < p.k_tiles)
				weights[step] =
					codes[step / TILE_STEPS * TILE_VECTORS + step % TILE_STEPS * WARP_LANES];
		load_scales(of_rows, format, bytes + S::SCALES_OFFSET + group_id() * S::SCALE_BYTES,
			    group_warp() * 8 + quad_id());
#pragma unroll
		for (uint32_t j = 0; j < S::TOKENS / 8; j++)
			of_tokens[j] = ((const float2 *)(bytes + S::TOKEN_SCALES_OFFSET))[j * 4 + lane_in_quad()];
		fence_proxy_async();

		wgmma_pin(unscaled.value[0]);
		wgmma_fence();
		wgmma_e4m3<false>(unscaled.value[0], weights[0], token_descriptor<S>(stage, 0));
#pragma unroll
		for (uint32_t step = 1; step < K_STEPS; step++)
			wgmma_e4m3<true>(unscaled.value[0], weights[step], token_descriptor<S>(stage, step));
		wgmma_commit();
		wgmma_wait<0>();
		wgmma_pin(unscaled.value[0]);
		release(ring.empty());

		sums.each([&](uint32_t, uint32_t j, uint32_t r) {
			sums.value[0][j][r] = fmaf(unscaled.value[0][j][r] * (r % 2 ? of_tokens[j].y : of_tokens[j].x),
						   r / 2 ? of_rows[0].y : of_rows[0].x, sums.value[0][j][r]);
		});
	}
}

template <typename S>
DEVICE void multiply(Sums<S> &sums, Ring<S> &ring, const gemm_params &p, const Work &work, const device_matrix &matrix)
{
	if constexpr (S::FP8) {
		multiply_fp8(sums, ring, p, matrix.format);
	} else if constexpr (S::GGUF) {
		with_group_shape(matrix.gguf,
				 [&](auto shape) { multiply_gguf<decltype(shape)>(sums, ring, p, matrix.gguf); });
	} else if constexpr (S::QUANTIZED) {
		Decoder<S> decoder = decoder_for<S>(p, matrix);

		if (decoder.promotion_mask == 0)
			multiply_codes<1>(sums, ring, p, work, decoder);
		else if (decoder.promotion_mask == 1)
			multiply_codes<2>(sums, ring, p, work, decoder);
		else
			multiply_codes<K_STEPS>(sums, ring, p, work, decoder);
	} else {
		multiply_floats(sums, ring, p);
	}
	if constexpr (S::QUANTIZED)
		apply_outer_scale(sums, matrix);
}
