/* The grouped GEMM. A block multiplies some rows of one expert's weights (the instruction's A operand) by one tile of
 * that expert's tokens (its B operand), along all of K in order. So a token's result does not depend on the tile's
 * size, its place in the tile or its neighbours.
 */
#include "kernels/cuda/gemm_epilogue.cuh"
#include "kernels/cuda/scalings.cuh"

template <enum layout LAYOUT, int TOKENS, int ROWS, int WARPS_DOWN, int STAGES_>
struct Shape : TileShape<LAYOUT, TOKENS, ROWS, WARPS_DOWN, GEMM_WARPS / WARPS_DOWN> {
	static constexpr uint32_t STAGES = STAGES_, STAGE_BYTES = GEMM_STAGE_BYTES(LAYOUT, TOKENS, ROWS, 1);

	static_assert(TOKENS * RESULT_PITCH_OF(ROWS) * sizeof(float) <= STAGES * STAGE_BYTES,
		      "results reuse the pipeline");
	static_assert(STAGES >= 3);
};

static_assert(PACK_MAX_SCALE_BYTES <= COPY_BYTES);

/* Of each tile of rows, a block asks for so much ahead of its turn: two lines for each thread. */
constexpr uint32_t PREFETCH_LINES = 2 * GEMM_THREADS;

/* Where one thread's copies come from, at K = 0. */
template <typename S>
struct Sources {
	const uint8_t *weights, *scales;
	uint32_t weights_step, scales_step; /* to the second tile of rows */
	TokenSources<S> tokens;
};

/* What one step along K multiplies, if the weights are floats. */
template <typename S>
struct Fragments {
	uint32_t weights[S::BANDS][4];
	uint32_t tokens[S::WARP_TOKENS / FRAGMENT][4];
};

/* ---- From global to shared memory ---- */

/* What overhangs the weights points at the last that exist, and its results are dropped. */
template <typename S>
DEVICE Sources<S> find_sources(const gemm_params &p, const Work &work, const device_matrix &matrix)
{
	const uint32_t own_bytes = threadIdx.x * CHUNK_BYTES;
	const uint64_t row_tile = work.first_row / PACK_TILE;
	Sources<S> from;

	static_assert(S::WEIGHT_TILES <= 2);
	from.weights_step = p.k_tiles * tile_bytes<S>(matrix);
	from.scales_step = spans_in(matrix.format, p.k_tiles) * record_bytes(matrix.format);
	from.weights = table_array<uint8_t>(p.matrices, matrix.tiles) + row_tile * from.weights_step + own_bytes;
	from.scales = table_array<uint8_t>(p.matrices, matrix.scales) + row_tile * from.scales_step + own_bytes;
	if (row_tile + 1 == p.row_tiles)
		from.weights_step = from.scales_step = 0;
	from.tokens = find_tokens<S>(p, work);
	return from;
}

/* Keeps the memory busy while the kernel before this one still runs. */
template <typename S>
DEVICE void prefetch_ahead(const gemm_params &p)
{
	run_ahead();

	const Work work = find_work<S>(p, 0, p.tokens.n_tiles, blockIdx.x);
	const device_matrix &matrix = p.matrices[work.tile.expert];
	const uint32_t row_tile = work.first_row / PACK_TILE;

	if (work.tile.count == 0 || matrix.layout != p.layout)
		return;

	const uint32_t bytes = p.k_tiles * tile_bytes<S>(matrix);
	const uint8_t *weights = table_array<uint8_t>(p.matrices, matrix.tiles) + (uint64_t)row_tile * bytes;

#pragma unroll 1
	for (uint32_t line = threadIdx.x; line < smaller(bytes / L2_LINE_BYTES, PREFETCH_LINES); line += GEMM_THREADS)
		for (uint32_t i = 0; i < S::WEIGHT_TILES && row_tile + i < p.row_tiles; i++)
			prefetch_line(weights + (i * bytes + line * L2_LINE_BYTES));
}

/* Weights and scales are copied as they lie. They get no hint to evict them first, since ptxas before 13.4 miscompiles
 * cp.async with such a policy. */
template <typename S>
DEVICE void start_copies(uint32_t stage, const Sources<S> &from, const gemm_params &p, const device_matrix &matrix,
			 uint32_t k_tile, uint32_t tokens)
{
	const uint32_t base = shared_address(shared_memory()) + stage, own_bytes = threadIdx.x * CHUNK_BYTES;
	const scale_format &format = matrix.format;

#pragma unroll
	for (uint32_t i = 0; i < S::WEIGHT_TILES; i++)
#pragma unroll
		for (uint32_t offset = 0; offset < S::TILE_BYTES; offset += COPY_BYTES)
			if (!S::GGUF || offset + own_bytes < tile_bytes<S>(matrix))
				cp_async_16(base + i * S::TILE_BYTES + offset + own_bytes,
					    from.weights + (i * from.weights_step + k_tile * tile_bytes<S>(matrix)) +
						    offset,
					    CHUNK_BYTES);
	copy_tokens(stage, from.tokens, p, k_tile, tokens);
	if (S::QUANTIZED && own_bytes < staged_scale_bytes<S>(matrix))
#pragma unroll
		for (uint32_t i = 0; i < S::WEIGHT_TILES; i++)
			cp_async_16(base + S::SCALES_OFFSET + i * S::SCALE_BYTES + own_bytes,
				    from.scales + (i * from.scales_step +
						   (k_tile * PACK_TILE >> format.span_shift) * record_bytes(format)),
				    CHUNK_BYTES);
}

/* Fills all stages but one, and waits for the first. Every tile commits a group, if only an empty one, so that the
 * count to wait for is a constant. */
template <typename S>
DEVICE void start_pipeline(const gemm_params &p, const Work &work, const Sources<S> &from, const device_matrix &matrix)
{
#pragma unroll 1
	for (uint32_t k = 0; k < S::STAGES - 1; k++) {
		if (k < p.k_tiles)
			start_copies(k * S::STAGE_BYTES, from, p, matrix, k, work.tile.count);
		cp_async_commit();
	}
	cp_async_wait<S::STAGES - 2>();
	__syncthreads();
}

/* A stage is named by its offset in shared memory. */
template <typename S>
DEVICE uint32_t stage_after(uint32_t stage)
{
	return stage == (S::STAGES - 1) * S::STAGE_BYTES ? 0 : stage + S::STAGE_BYTES;
}

/* Returns what a lane gives to ldmatrix for the warp's first 16 tokens. */
template <typename S>
DEVICE uint32_t token_address(uint32_t stage, uint32_t step)
{
	const uint32_t lane = lane_id();

	return shared_address(shared_memory()) + stage + S::TOKENS_OFFSET +
	       swizzled(warp_first_token<S>() + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
}

/* ---- Floats ---- */

/* The four matrices of A go down, then along K. Those of B go along K, then to the next eight tokens. */
template <typename S>
DEVICE void load_fragments(Fragments<S> &to, uint32_t stage, uint32_t step)
{
	const uint32_t lane = lane_id(), base = shared_address(shared_memory()) + stage;
	const uint32_t weights = base + swizzled(warp_first_row<S>() + lane % 16, 2 * step + lane / 16);
	const uint32_t tokens = token_address<S>(stage, step);

#pragma unroll
	for (uint32_t i = 0; i < S::BANDS; i++)
		ldmatrix_x4(to.weights[i], weights + i * FRAGMENT * PACK_ROW_BYTES);
#pragma unroll
	for (uint32_t i = 0; i < S::WARP_TOKENS / FRAGMENT; i++)
		ldmatrix_x4(to.tokens[i], tokens + i * FRAGMENT * PACK_ROW_BYTES);
}

template <typename S>
DEVICE void multiply_fragments(Sums<S> &sums, const Fragments<S> &f)
{
	sums.each_block([&](uint32_t i, uint32_t j) {
		mma(S::DTYPE, sums.value[i][j], f.weights[i], f.tokens[j / 2][j % 2 * 2],
		    f.tokens[j / 2][j % 2 * 2 + 1]);
	});
}

/* Two pipelines overlap: copies run STAGES - 1 tiles ahead, and fragments one step ahead. The one barrier per tile
 * both publishes the next stage and frees the current one. */
template <typename S>
DEVICE void multiply_floats(Sums<S> &sums, const gemm_params &p, const Work &work, const Sources<S> &from,
			    const device_matrix &matrix)
{
	constexpr uint32_t LAST_STEP = K_STEPS - 1;
	uint32_t stage = 0, free_stage = (S::STAGES - 1) * S::STAGE_BYTES;
	Fragments<S> fragments[2] = {};

	load_fragments(fragments[0], stage, 0);
#pragma unroll 1
	for (uint32_t k = 0; k < p.k_tiles; k++) {
		if (k + S::STAGES - 1 < p.k_tiles)
			start_copies(free_stage, from, p, matrix, k + S::STAGES - 1, work.tile.count);
		cp_async_commit();
#pragma unroll
		for (uint32_t step = 0; step < LAST_STEP; step++) {
			load_fragments(fragments[(step + 1) % 2], stage, step + 1);
			multiply_fragments(sums, fragments[step % 2]);
		}
		cp_async_wait<S::STAGES - 2>();
		__syncthreads();
		free_stage = stage;
		stage = stage_after<S>(stage);
		if (k + 1 < p.k_tiles)
			load_fragments(fragments[0], stage, 0);
		multiply_fragments(sums, fragments[LAST_STEP % 2]);
	}
}

/* ---- Codes ---- */

/* Adds the products of group `number` and 16 of the warp's tokens to to[band][block] and the block after it. With
 * offsets, it also adds up each of those tokens. */
template <typename S, typename G, uint32_t BLOCKS>
DEVICE void multiply_tokens(float (&to)[S::BANDS][BLOCKS][4], uint32_t block, float (&token_sums)[2][4],
			    const Group<S, G> &group, uint32_t stage, uint32_t number, uint32_t first_token)
{
	const uint32_t ones[] = { BF16_POWER<0>, BF16_POWER<0>, BF16_POWER<0>, BF16_POWER<0> };

#pragma unroll
	for (uint32_t step = 0; step < G::STEPS; step++) {
		uint32_t tokens[4];

		ldmatrix_x4(tokens, token_address<S>(stage, number * G::STEPS + step) + first_token * PACK_ROW_BYTES);
#pragma unroll
		for (uint32_t j = 0; j < 2; j++) {
#pragma unroll
			for (uint32_t i = 0; i < S::BANDS; i++)
				mma_bf16(to[i][block + j], group.fragments[step][i], tokens[2 * j], tokens[2 * j + 1]);
			if constexpr (G::TERMS == 2)
				mma_bf16(token_sums[j], ones, tokens[2 * j], tokens[2 * j + 1]);
		}
	}
}

/* Promotes 16 tokens at a time, so that their products need few registers. */
template <typename S, typename G>
DEVICE void multiply_and_promote(Sums<S> &sums, const Group<S, G> &group, const gemm_params &p, uint32_t stage,
				 uint32_t number, uint32_t first_token)
{
	float products[S::BANDS][2][4] = {}, token_sums[2][4] = {};

	multiply_tokens(products, 0, token_sums, group, stage, number, first_token);
#pragma unroll
	for (uint32_t j = 0; j < 2; j++) {
		const uint32_t block = first_token / 8 + j;

#pragma unroll
		for (uint32_t i = 0; i < S::BANDS; i++) {
			if (G::ROUNDED && p.input.scales)
				scale_by_tokens(products[i][j], token_scales_of<S>(stage)[4 * block]);
#pragma unroll
			for (uint32_t term = 0; term < G::TERMS; term++)
				add_term(sums.value[i][block], term ? token_sums[j] : products[i][j],
					 group.factors[term][i]);
		}
	}
}

template <typename S, typename G>
DEVICE void multiply_group(Sums<S> &sums, const Group<S, G> &group, const gemm_params &p, uint32_t stage,
			   uint32_t number)
{
	float unused[2][4] = {};

#pragma unroll
	for (uint32_t token = 0; token < S::WARP_TOKENS; token += FRAGMENT) {
		if constexpr (G::PROMOTION == PROMOTED_EVERY_GROUP)
			multiply_and_promote(sums, group, p, stage, number, token);
		else
			multiply_tokens(sums.value, token / 8, unused, group, stage, number, token);
	}
}

/* Waits for tile k + 1, and starts to refill the stage of tile k - 1, which the barrier frees. */
template <typename S>
DEVICE void turn_stages(uint32_t free_stage, const gemm_params &p, const Work &work, const Sources<S> &from,
			const device_matrix &matrix, uint32_t k)
{
	cp_async_wait<S::STAGES - 3>();
	__syncthreads();
	if (k + S::STAGES - 1 < p.k_tiles)
		start_copies(free_stage, from, p, matrix, k + S::STAGES - 1, work.tile.count);
	cp_async_commit();
}

/* Each group is decoded under the one before it, so a tile's barrier comes before its last group. After the last tile,
 * its own first group is decoded again, which spares the loop a branch.
 *
 * Where many sums are promoted after every group, ptxas would overlap unrolled groups until it ran out of registers.
 * The largest tile of LAYOUT_GGUF has none to spare for a second group either. */
template <typename G, typename S>
DEVICE void multiply_codes(Sums<S> &sums, const gemm_params &p, const Work &work, const Sources<S> &from,
			   const device_matrix &matrix)
{
	constexpr bool SPANS = G::PROMOTION == PROMOTED_AFTER_SPANS, EVERY = G::PROMOTION == PROMOTED_EVERY_GROUP;
	constexpr bool AHEAD = !S::GGUF || S::TOKENS < 64;
	[[maybe_unused]] constexpr uint32_t UNROLL = G::STEPS == 1 || (EVERY && S::TOKENS > FRAGMENT) ? 1 : 2;
	const uint32_t mask = promotion_mask<G>(p, matrix);
	uint32_t stage = 0, free_stage = (S::STAGES - 1) * S::STAGE_BYTES;
	Sums<S> unscaled[1] = {};
	Sums<S> &to = SPANS ? unscaled[0] : sums;
	Group<S, G> next = {};

	if (AHEAD)
		load_group(next, matrix, { stage, 0 }, 0);
#pragma unroll 1
	for (uint32_t k = 0; k < p.k_tiles; k++) {
		const uint32_t next_stage = k + 1 < p.k_tiles ? stage_after<S>(stage) : stage;

#pragma unroll UNROLL
		for (uint32_t number = 0; number < G::PER_TILE; number++) {
			if (!AHEAD)
				load_group(next, matrix, { stage, 0 }, number);

			const Group<S, G> group = next;
			const bool last = number + 1 == G::PER_TILE;

			if (last)
				turn_stages(free_stage, p, work, from, matrix, k);
			if (AHEAD)
				load_group(next, matrix, { last ? next_stage : stage, 0 }, (number + 1) % G::PER_TILE);
			multiply_group(to, group, p, stage, number);
		}
		if constexpr (SPANS) {
			if (((k + 1) & mask) == 0 || k + 1 == p.k_tiles) {
				load_span_factors(next, matrix, { stage, 0 });
				promote(sums, unscaled, next, p, stage);
				to = {};
			}
		}
		free_stage = stage;
		stage = next_stage;
	}
}

template <typename S>
DEVICE void gemm(const gemm_params &p)
{
	if (blockIdx.x < p.early_blocks)
		prefetch_ahead<S>(p);
	await_turn();

	const Work work = find_work<S>(p, 0, p.tokens.n_tiles, blockIdx.x);

	if (work.tile.count == 0)
		return;

	const device_matrix matrix = p.matrices[work.tile.expert];
	const Sources<S> from = find_sources<S>(p, work, matrix); /* before the branch, so that their loads overlap */
	Sums<S> sums = {};

	if (matrix.layout != p.layout)
		return;
	start_pipeline(p, work, from, matrix);
	if constexpr (S::QUANTIZED) {
		with_scaling<S::LAYOUT>(matrix.scaling, [&](auto shape) INLINED {
			multiply_codes<decltype(shape)>(sums, p, work, from, matrix);
		});
		__syncthreads();
	} else {
		multiply_floats(sums, p, work, from, matrix); /* Its last barrier follows its last use of a stage. */
	}
	epilogue<S>(p, work, matrix, sums, (float *)shared_memory(), [] { __syncthreads(); });
}

#define X(name, layout, tokens, rows, warps_down, stages)                                                              \
	extern "C" __global__ void __launch_bounds__(GEMM_THREADS, 2) moe_gemm_##name##_##tokens(const gemm_params p)  \
	{                                                                                                              \
		gemm<Shape<layout, tokens, rows, warps_down, (stages)>>(p);                                            \
	}
GEMM_KERNELS(X)
#undef X
