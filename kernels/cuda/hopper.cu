/* The grouped GEMM for sm_90a, or two of them fused. It takes the same packed weights as gemm.cu.
 *
 * A block stays on its multiprocessor and works through tiles. Its last warpgroup, the producer, only starts copies:
 * weights and scales in bulk, and tokens by cp.async, which can gather. Each other warpgroup is a consumer, which
 * multiplies 64 rows of the weights by all of the tokens. They share a ring of stages, each with a barrier that says
 * "full" and one that says "empty". So the next tile's copies run under this one's epilogue.
 */
#include "kernels/cuda/gemm_epilogue.cuh"
#include "kernels/cuda/hopper_multiply.cuh"
#include "kernels/cuda/hopper_queue.cuh"

/* 128 * 56 + 256 * 224 is what 384 threads are launched with, at 168 each. */
constexpr int PRODUCER_REGISTERS = 56, CONSUMER_REGISTERS = 224;

/* Of a consumer's weights. All blocks together then ask for a third of an H100's L2. */
constexpr uint32_t PREFETCH_BYTES = 64 << 10;

/* ---- The producer ---- */

/* A tile of rows that overhangs the weights is given the last that exists, and its results are dropped. */
DEVICE uint64_t row_tile_of(const gemm_params &p, const Work &work, uint32_t consumer)
{
	return smaller(work.first_row / PACK_TILE + consumer, p.row_tiles - 1);
}

template <typename S>
DEVICE void copy_weights(const Ring<S> &ring, const gemm_params &p, const Work &work, const device_matrix &matrix,
			 uint32_t k_tile)
{
	const uint32_t stage = shared_address(shared_memory()) + ring.offset();
	const uint32_t record = S::QUANTIZED ? record_bytes(matrix.format) : 0;
	const uint32_t bytes = smaller(S::K_TILES, p.k_tiles - k_tile) * tile_bytes<S>(matrix);
	const uint32_t scale_bytes = spans_in(matrix.format, 1) * record;

	mbarrier_arrive_expecting(ring.full(), S::CONSUMERS * (bytes + scale_bytes));
#pragma unroll
	for (uint32_t i = 0; i < S::CONSUMERS; i++) {
		const uint64_t row_tile = row_tile_of(p, work, i);
		const uint64_t span = row_tile * spans_in(matrix.format, p.k_tiles) +
				      (k_tile * PACK_TILE >> matrix.format.span_shift);

		bulk_copy(stage + i * S::WEIGHT_BYTES,
			  table_array<uint8_t>(p.matrices, matrix.tiles) +
				  (row_tile * p.k_tiles + k_tile) * tile_bytes<S>(matrix),
			  bytes, ring.full());
		if (S::QUANTIZED)
			bulk_copy(stage + S::SCALES_OFFSET + i * S::SCALE_BYTES,
				  table_array<uint8_t>(p.matrices, matrix.scales) + span * record, scale_bytes,
				  ring.full());
	}
}

template <typename S>
DEVICE void copy_token_scales(const Ring<S> &ring, const gemm_params &p, const Work &work, uint32_t span)
{
	const uint64_t place = place_of(work.tile, group_thread());

	if (group_thread() < S::TOKENS)
		cp_async_4(shared_address(shared_memory()) + ring.offset() + S::TOKEN_SCALES_OFFSET +
				   group_thread() * sizeof(float),
			   p.input.scales + place * (p.input.pitch >> INPUT_SPAN_SHIFT) + span);
}

/* Keeps the memory busy while the tile's tokens are still being computed. */
template <typename S>
DEVICE void prefetch_weights(const gemm_params &p, const Work &work, const device_matrix &matrix)
{
	const uint32_t bytes = p.k_tiles * tile_bytes<S>(matrix);

	if (group_thread() < S::CONSUMERS)
		prefetch_to_l2(table_array<uint8_t>(p.matrices, matrix.tiles) +
				       row_tile_of(p, work, group_thread()) * bytes,
			       smaller(bytes, PREFETCH_BYTES));
}

template <typename S>
DEVICE void produce(const hopper_params &h)
{
	Ring<S> ring = { h.stages, 0, 1 };

	for_each_tile<S>(h, [&](bool second, const Work &work, const device_matrix matrix) {
		const gemm_params &p = h.gemms[second];
		const TokenSources<S> tokens = find_tokens<S>(p, work);

		if (second) {
			prefetch_weights<S>(p, work, matrix);
			await_first_gemm<S>(h, work);
		}
#pragma unroll 1
		for (uint32_t k = 0; k < p.k_tiles; k += S::K_TILES, ring.advance()) {
			mbarrier_wait(ring.empty(), ring.lap);
			if (group_thread() == 0)
				copy_weights(ring, p, work, matrix, k);
			copy_tokens(ring.offset(), tokens, k / S::K_TILES, work.tile.count);
			if constexpr (S::FP8)
				copy_token_scales(ring, p, work, k / S::K_TILES);
			mbarrier_arrive_after_copies(ring.full());
		}
	});
	cp_async_commit();
	cp_async_wait<0>();
}

/* ---- The consumers ---- */

/* The stages are busy with the next tile, so a consumer has room of its own, for a few tokens at a time. */
template <typename S>
DEVICE void finish_tile(const gemm_params &p, const Work &work, const Sums<S> &sums, uint32_t stages)
{
	using Piece = typename S::Piece;
	constexpr uint32_t BLOCKS = Piece::TOKENS / 8;
	float *results = (float *)(shared_memory() + stages * S::STAGE_BYTES + group_id() * S::RESULT_BYTES);
	auto synchronize = [] {
		group_id() == 0 ? named_barrier<1>(GEMM_THREADS) : named_barrier<S::CONSUMERS>(GEMM_THREADS);
	};

#pragma unroll 1
	for (uint32_t first = 0; first < work.tile.count; first += Piece::TOKENS) {
		const token_tile tile = { work.tile.expert, work.tile.first + first,
					  smaller(work.tile.count - first, Piece::TOKENS) };
		Sums<Piece> piece = {};

		/* Registers cannot be indexed. */
		sums.each([&](uint32_t, uint32_t j, uint32_t r) {
			if (j / BLOCKS * Piece::TOKENS == first)
				piece.value[0][j % BLOCKS][r] = sums.value[0][j][r];
		});
		epilogue(p, { tile, work.first_row + group_id() * PACK_TILE, work.tile_number }, piece, results,
			 synchronize);
		synchronize();
	}
}

template <typename S>
DEVICE void consume(const hopper_params &h)
{
	Ring<S> ring = { h.stages, 0, 0 };

	for_each_tile<S>(h, [&](bool second, const Work &work, const device_matrix matrix) {
		Sums<S> sums = {};

		multiply(sums, ring, h.gemms[second], work, matrix);
		finish_tile(h.gemms[second], work, sums, h.stages);
		if (!second)
			announce_tile(h, work);
	});
}

template <typename S>
DEVICE void hopper_gemm(const hopper_params &h)
{
	const Ring<S> ring = { h.stages, threadIdx.x, 0 };
	const Tickets<S> tickets = { h.stages };

	if (threadIdx.x < h.stages) {
		mbarrier_init(ring.full(), GEMM_THREADS + 1);
		mbarrier_init(ring.empty(), S::CONSUMERS * GEMM_WARPS);
		fence_proxy_async();
	}
	if (threadIdx.x < HOPPER_TICKETS) {
		mbarrier_init(tickets.full(threadIdx.x), 1);
		mbarrier_init(tickets.empty(threadIdx.x), (S::CONSUMERS + 1) * GEMM_WARPS);
	}
	__syncthreads();
	await_turn();

	if (group_id() == S::CONSUMERS) {
		if constexpr (S::CONSUMERS > 1)
			give_up_registers<PRODUCER_REGISTERS>();
		produce<S>(h);
	} else {
		if constexpr (S::CONSUMERS > 1)
			claim_registers<CONSUMER_REGISTERS>();
		consume<S>(h);
	}
}

#define X(name, layout, tokens, consumers)                                                                             \
	extern "C" __global__ void __launch_bounds__(HOPPER_THREADS(consumers), HOPPER_BLOCKS(consumers))              \
		moe_wgmma_##name##_##tokens(const __grid_constant__ hopper_params h)                                   \
	{                                                                                                              \
		hopper_gemm<HopperShape<layout, tokens, (consumers)>>(h);                                              \
	}
HOPPER_KERNELS(X)
#undef X
