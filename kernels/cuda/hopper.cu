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
#include "kernels/cuda/hopper_rounding.cuh"

/* Where a multiprocessor's registers are short, the producer hands some of its own to the consumers. Two consumers are
 * launched with 168 for each thread, and one with 80 if three blocks share the multiprocessor. */
constexpr int PRODUCER_REGISTERS = 56;

template <typename S>
constexpr int CONSUMER_REGISTERS = S::CONSUMERS == 2				 ? 224
				   : HOPPER_BLOCKS(S::LAYOUT, S::CONSUMERS) == 3 ? 104
										 : 0;

/* Of a consumer's weights. All blocks together then ask for a third of an H100's L2. */
constexpr uint32_t PREFETCH_BYTES = 64 << 10;

constexpr uint32_t TILE_SHIFT = 6;
static_assert(1 << TILE_SHIFT == PACK_TILE);

/* ---- The producer ---- */

/* A tile of rows that overhangs the weights is given the last that exists, and its results are dropped. */
DEVICE uint64_t row_tile_of(const gemm_params &p, const Work &work, uint32_t consumer)
{
	return smaller(work.first_row / PACK_TILE + consumer, p.row_tiles - 1);
}

/* A consumer's weights or scales, which have `unit` bytes for every 2 to the power of `shift` values of K. */
struct Stream {
	const uint8_t *source;
	uint32_t target; /* within a stage */
	uint32_t unit, shift, stage_bytes, bytes;
	uint64_t policy;
};

/* Weights that no other tile needs are evicted from L2 first, so that the tokens stay. */
template <typename S>
DEVICE Stream find_stream(const gemm_params &p, const Work &work, const device_matrix &matrix, uint32_t number)
{
	const uint32_t consumer = number % S::CONSUMERS, tile = tile_bytes<S>(matrix);
	const bool scales = S::QUANTIZED && number >= S::CONSUMERS;
	Stream stream = {
		nullptr, consumer * S::WEIGHT_BYTES, tile, TILE_SHIFT, S::K_TILES * tile, p.k_tiles * tile, 0
	};

	if (scales) {
		const uint32_t record = record_bytes(matrix.format);

		stream = { nullptr,
			   S::SCALES_OFFSET + consumer * S::SCALE_BYTES,
			   record,
			   matrix.format.span_shift,
			   staged_scale_bytes<S>(matrix),
			   spans_in(matrix.format, p.k_tiles) * record,
			   0 };
	}
	stream.source = table_array<uint8_t>(p.matrices, scales ? matrix.scales : matrix.tiles) +
			row_tile_of(p, work, consumer) * stream.bytes;
	stream.policy = l2_policy(work.tile.is_only);
	return stream;
}

/* For one thread. */
template <typename S>
DEVICE void copy_stream(const Ring<S> &ring, const Stream &stream, uint32_t k_tile)
{
	const uint32_t done = (k_tile * PACK_TILE >> stream.shift) * stream.unit;
	const uint32_t bytes = smaller(stream.stage_bytes, stream.bytes - done);

	mbarrier_arrive_expecting(ring.full(), bytes);
	bulk_copy(shared_address(shared_memory()) + ring.offset() + stream.target, stream.source + done, bytes,
		  ring.full(), stream.policy);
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

/* The same for a block's first tile, while the kernel before this one still runs. */
template <typename S>
DEVICE void prefetch_ahead(const hopper_params &h)
{
	run_ahead();
	visit_ticket<S>(h, h.gemms[0].tokens.n_tiles, blockIdx.x,
			[&](bool, const Work &work, const device_matrix &matrix) {
				prefetch_weights<S>(h.gemms[0], work, matrix);
			});
}

template <typename S>
DEVICE void produce(const hopper_params &h)
{
	const uint32_t warp = agreed(group_warp());
	Ring<S> ring = { h.stages, 0, 1 };

	for_each_tile<S>(h, [&](bool second, const Work &work, const device_matrix matrix) INLINED {
		const gemm_params &p = h.gemms[second];
		const TokenSources<S> tokens = find_tokens<S>(p, work);
		const Stream stream = find_stream<S>(p, work, matrix, warp);
		const uint32_t k_tiles = p.k_tiles;

		if (second) {
			prefetch_weights<S>(p, work, matrix);
			await_first_gemm<S>(h, work);
		}
#pragma unroll 1
		for (uint32_t k = 0; k < k_tiles; k += S::K_TILES, ring.advance()) {
			mbarrier_wait(ring.empty(), ring.lap);
			if (warp < S::STREAMS && elect_one())
				copy_stream(ring, stream, k);
			copy_tokens(ring.offset(), tokens, p, k, work.tile.count);
			mbarrier_arrive_after_copies(ring.full());
		}
	});
	cp_async_commit();
	cp_async_wait<0>();
}

/* ---- The consumers ---- */

/* The stages are busy with the next tile, so a consumer has room of its own for results, a few tokens at a time. */
template <typename S>
DEVICE void consume(const hopper_params &h, uint32_t number)
{
	const Consumer<S> own = { number,
				  (float *)(shared_memory() + h.stages * S::STAGE_BYTES + number * S::RESULT_BYTES) };
	Ring<S> ring = { h.stages, 0, 0 };

	for_each_tile<S>(h, [&](bool second, const Work &work, const device_matrix matrix) INLINED {
		const Work share = { work.tile, work.first_row + number * PACK_TILE, work.tile_number };
		Sums<S> sums = {};

		multiply(sums, ring, own, h.gemms[second], work.tile.count, matrix);
		epilogue<typename S::PieceShape>(h.gemms[second], share, matrix, sums, own.results,
						 [&] { own.synchronize(); });
		if (!second && (!S::FP8 || !h.rounding.transforms || round_if_last(h, share, own)))
			announce_tile(h, work);
	});
}

template <typename S>
DEVICE void hopper_gemm(const hopper_params &h)
{
	const Ring<S> ring = { h.stages, threadIdx.x, 0 };
	const Tickets<S> tickets = { h.stages };
	const uint32_t group = agreed(threadIdx.x / GEMM_THREADS);

	if (threadIdx.x < h.stages) {
		mbarrier_init(ring.full(), GEMM_THREADS + S::STREAMS);
		mbarrier_init(ring.empty(), S::CONSUMERS * GEMM_WARPS);
		fence_proxy_async();
	}
	if (threadIdx.x < HOPPER_TICKETS) {
		mbarrier_init(tickets.full(threadIdx.x), 1);
		mbarrier_init(tickets.empty(threadIdx.x), (S::CONSUMERS + 1) * GEMM_WARPS);
	}
	__syncthreads();
	if (blockIdx.x < h.gemms[0].early_blocks && threadIdx.x < WARP_LANES)
		prefetch_ahead<S>(h);
	__syncwarp();
	await_turn();

	if (group == S::CONSUMERS) {
		if constexpr (CONSUMER_REGISTERS<S> != 0)
			give_up_registers<PRODUCER_REGISTERS>();
		produce<S>(h);
	} else {
		if constexpr (CONSUMER_REGISTERS<S> != 0)
			claim_registers<CONSUMER_REGISTERS<S>>();
		consume<S>(h, S::CONSUMERS > 1 ? group : 0);
	}
}

#define X(name, layout, tokens, consumers)                                                                             \
	extern "C" __global__ void __launch_bounds__(HOPPER_THREADS(consumers), HOPPER_BLOCKS(layout, consumers))      \
		moe_wgmma_##name##_##tokens(const __grid_constant__ hopper_params h)                                   \
	{                                                                                                              \
		hopper_gemm<HopperShape<layout, tokens, (consumers)>>(h);                                              \
	}
HOPPER_KERNELS(X)
#undef X
