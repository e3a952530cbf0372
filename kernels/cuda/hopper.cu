/* The grouped GEMM for sm_90a. It takes the same packed weights as gemm.cu, and adds in the same order.
 *
 * A block stays on its multiprocessor and works through tiles. Its last warpgroup, the producer, only starts copies:
 * weights and scales in bulk, and tokens by cp.async, which can gather. Each other warpgroup is a consumer, which
 * multiplies 64 rows of the weights by all of the tokens. They share a ring of stages, each with a barrier that says
 * "full" and one that says "empty". So the next tile's copies run under this one's epilogue.
 *
 *	| stage 0 | stage 1 | ... | results of each consumer | full, empty | full, empty | ... |
 */
#include <ptx_sm90.cuh>

#include "kernels/cuda/descriptor.h"
#include "kernels/cuda/gemm_epilogue.cuh"
#include "kernels/cuda/gemm_steps.cuh"

/* 128 * 56 + 256 * 224 is what 384 threads are launched with, at 168 each. */
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

template <enum layout LAYOUT, int TOKENS, int CONSUMERS_>
struct HopperShape : TileShape<LAYOUT, TOKENS, CONSUMERS_ * PACK_TILE, CONSUMERS_ * GEMM_WARPS, 1> {
	static constexpr uint32_t CONSUMERS = CONSUMERS_, STAGE_BYTES = HOPPER_STAGE_BYTES(LAYOUT, TOKENS, CONSUMERS);

	/* What a consumer's epilogue takes at a time. */
	using Piece = TileShape<LAYOUT, HOPPER_PIECE_TOKENS(TOKENS), PACK_TILE, GEMM_WARPS, 1>;
	static constexpr uint32_t RESULT_BYTES = HOPPER_RESULT_BYTES(TOKENS);

	static_assert(RESULT_BYTES == sizeof(float) * Piece::TOKENS * Piece::RESULT_PITCH);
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
		return shared_address(shared_memory()) + stages * S::STAGE_BYTES + S::CONSUMERS * S::RESULT_BYTES +
		       stage * HOPPER_BARRIER_BYTES;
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

/* Both sides walk the same tiles, so none need be passed on. */
template <typename S, typename Visit>
DEVICE void for_each_tile(const gemm_params &p, Visit visit)
{
	const uint32_t count = p.tokens.n_tiles * pieces(p.row_tiles, S::WEIGHT_TILES);

#pragma unroll 1
	for (uint32_t index = blockIdx.x; index < count; index += gridDim.x) {
		const Work work = find_work<S>(p, index);

		if (work.tile.count && p.matrices[work.tile.expert].layout == S::LAYOUT)
			visit(work, p.matrices[work.tile.expert]);
	}
}

/* ---- The producer ---- */

/* A tile of rows that overhangs the weights is given the last that exists, and its results are dropped. */
template <typename S>
DEVICE void copy_weights(const Ring<S> &ring, const gemm_params &p, const Work &work, const device_matrix &matrix,
			 uint32_t k_tile)
{
	const uint32_t stage = shared_address(shared_memory()) + ring.offset();
	const uint32_t record = S::QUANTIZED ? record_bytes(matrix.format) : 0;
	const uint32_t scale_bytes = spans_in(matrix.format, 1) * record;

	mbarrier_arrive_expecting(ring.full(), S::WEIGHT_TILES * (S::TILE_BYTES + scale_bytes));
#pragma unroll
	for (uint32_t i = 0; i < S::WEIGHT_TILES; i++) {
		const uint64_t row_tile = smaller(work.first_row / PACK_TILE + i, p.row_tiles - 1);
		const uint64_t span = row_tile * spans_in(matrix.format, p.k_tiles) +
				      (k_tile * PACK_TILE >> matrix.format.span_shift);

		bulk_copy(stage + i * S::TILE_BYTES, matrix.tiles + (row_tile * p.k_tiles + k_tile) * S::TILE_BYTES,
			  S::TILE_BYTES, ring.full());
		if (S::QUANTIZED)
			bulk_copy(stage + S::SCALES_OFFSET + i * PACK_MAX_SCALE_BYTES, matrix.scales + span * record,
				  scale_bytes, ring.full());
	}
}

template <typename S>
DEVICE void produce(const gemm_params &p)
{
	Ring<S> ring = { p.stages, 0, 1 };

	for_each_tile<S>(p, [&](const Work &work, const device_matrix matrix) {
		const TokenSources<S> tokens = find_tokens<S>(p, work);

#pragma unroll 1
		for (uint32_t k = 0; k < p.k_tiles; k++, ring.advance()) {
			mbarrier_wait(ring.empty(), ring.lap);
			if (group_thread() == 0)
				copy_weights(ring, p, work, matrix, k);
			copy_tokens(ring.offset(), tokens, k, work.tile.count);
			mbarrier_arrive_after_copies(ring.full());
		}
	});
	cp_async_commit();
	cp_async_wait<0>();
}

/* ---- The consumers ---- */

template <typename S, typename Weights>
DEVICE void wgmma(Sums<S> &sums, const Weights &weights, uint32_t stage, uint32_t step)
{
	const uint64_t tokens = SWIZZLED_DESCRIPTOR(stage + S::TOKENS_OFFSET + step * FRAGMENT * 2);

	if constexpr (S::DTYPE == DTYPE_BF16)
		wgmma_bf16(sums.value[0], weights, tokens);
	else
		wgmma_f16(sums.value[0], weights, tokens);
}

/* Returns its address. The fence is for the tokens, which did not come through wgmma's proxy. */
template <typename S>
DEVICE uint32_t await_stage(const Ring<S> &ring)
{
	mbarrier_wait(ring.full(), ring.lap);
	fence_proxy_async();
	return shared_address(shared_memory()) + ring.offset();
}

DEVICE void release_stage(uint32_t empty)
{
	__syncwarp();
	if (lane_id() == 0)
		mbarrier_arrive(empty);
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

		wgmma_fence();
#pragma unroll
		for (uint32_t step = 0; step < K_STEPS; step++)
			wgmma(sums, SWIZZLED_DESCRIPTOR(weights + step * FRAGMENT * 2), stage, step);
		wgmma_commit();
		wgmma_wait<1>();
		if (k > 0)
			release_stage(last_empty);
		last_empty = ring.empty();
	}
	wgmma_wait<0>();
	wgmma_pin(sums.value[0]);
	release_stage(last_empty);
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
			wgmma_pin(decoder.unscaled.value[0]);
			wgmma_fence();
#pragma unroll
			for (uint32_t i = 0; i < RUN; i++)
				wgmma(decoder.unscaled, weights[i].fragments[0], stage, first + i);
			wgmma_commit();
			wgmma_wait<0>();
			wgmma_pin(decoder.unscaled.value[0]);
			if (first + RUN == K_STEPS)
				release_stage(ring.empty());
			promote_if_due(sums, decoder, weights[RUN - 1], p, work, { k, first + RUN - 1 });
		}
	}
}

template <typename S>
DEVICE void multiply(Sums<S> &sums, Ring<S> &ring, const gemm_params &p, const Work &work, const device_matrix &matrix)
{
	if constexpr (S::QUANTIZED) {
		Decoder<S> decoder = decoder_for<S>(p, matrix);

		if (decoder.promotion_mask == 0)
			multiply_codes<1>(sums, ring, p, work, decoder);
		else if (decoder.promotion_mask == 1)
			multiply_codes<2>(sums, ring, p, work, decoder);
		else
			multiply_codes<K_STEPS>(sums, ring, p, work, decoder);
		apply_outer_scale(sums, matrix);
	} else {
		multiply_floats(sums, ring, p);
	}
}

/* The stages are busy with the next tile, so a consumer has room of its own, for a few tokens at a time. */
template <typename S>
DEVICE void finish_tile(const gemm_params &p, const Work &work, const Sums<S> &sums)
{
	using Piece = typename S::Piece;
	constexpr uint32_t BLOCKS = Piece::TOKENS / 8;
	float *results = (float *)(shared_memory() + p.stages * S::STAGE_BYTES + group_id() * S::RESULT_BYTES);
	auto synchronize = [] {
		group_id() == 0 ? named_barrier<1>(GEMM_THREADS) : named_barrier<S::CONSUMERS>(GEMM_THREADS);
	};

#pragma unroll 1
	for (uint32_t first = 0; first < work.tile.count; first += Piece::TOKENS) {
		const token_tile tile = { work.tile.expert, work.tile.first + first,
					  smaller(work.tile.count - first, Piece::TOKENS) };
		Sums<Piece> piece = {};

		sums.each([&](uint32_t, uint32_t j, uint32_t r) { /* registers cannot be indexed */
								  if (j / BLOCKS * Piece::TOKENS == first)
									  piece.value[0][j % BLOCKS][r] =
										  sums.value[0][j][r];
		});
		epilogue(p, { tile, work.first_row + group_id() * PACK_TILE }, piece, results, synchronize);
		synchronize();
	}
}

template <typename S>
DEVICE void consume(const gemm_params &p)
{
	Ring<S> ring = { p.stages, 0, 0 };

	for_each_tile<S>(p, [&](const Work &work, const device_matrix matrix) {
		Sums<S> sums = {};

		multiply(sums, ring, p, work, matrix);
		finish_tile(p, work, sums);
	});
}

template <typename S>
DEVICE void hopper_gemm(const gemm_params &p)
{
	if (threadIdx.x < p.stages) {
		const Ring<S> ring = { p.stages, threadIdx.x, 0 };

		mbarrier_init(ring.full(), GEMM_THREADS + 1);
		mbarrier_init(ring.empty(), S::CONSUMERS * GEMM_WARPS);
		fence_proxy_async();
	}
	__syncthreads();

	if (group_id() == S::CONSUMERS) {
		if constexpr (S::CONSUMERS > 1)
			give_up_registers<PRODUCER_REGISTERS>();
		produce<S>(p);
	} else {
		if constexpr (S::CONSUMERS > 1)
			claim_registers<CONSUMER_REGISTERS>();
		consume<S>(p);
	}
}

#define X(name, layout, tokens, consumers)                                                                             \
	extern "C" __global__ void __launch_bounds__(HOPPER_THREADS(consumers), HOPPER_BLOCKS(consumers))              \
		moe_wgmma_##name##_##tokens(const gemm_params p)                                                       \
	{                                                                                                              \
		hopper_gemm<HopperShape<layout, tokens, (consumers)>>(p);                                              \
	}
HOPPER_KERNELS(X)
#undef X
