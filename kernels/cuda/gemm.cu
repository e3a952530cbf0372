/* The grouped GEMM. A block multiplies some rows of one expert's weights (the instruction's A operand) by one tile of
 * that expert's tokens (its B operand), along all of K in order. So a token's result does not depend on the tile's
 * size, its place in the tile or its neighbours.
 *
 * Quantized weights take the same path. Wherever a scale ends that decode.cuh could not fold in, the sums so far are
 * scaled and promoted to a second set, so no weight is ever rounded.
 */
#include "kernels/cuda/gemm_epilogue.cuh"
#include "kernels/cuda/gguf.cuh"

template <enum layout LAYOUT, int TOKENS, int ROWS, int WARPS_DOWN, int STAGES_>
struct Shape : TileShape<LAYOUT, TOKENS, ROWS, WARPS_DOWN, GEMM_WARPS / WARPS_DOWN> {
	static constexpr uint32_t STAGES = STAGES_, STAGE_BYTES = GEMM_STAGE_BYTES(LAYOUT, TOKENS, ROWS);

	static_assert(TOKENS * RESULT_PITCH_OF(ROWS) * sizeof(float) <= STAGES * STAGE_BYTES,
		      "results reuse the pipeline");
	static_assert(STAGES >= 3);
};

static_assert(PACK_MAX_SCALE_BYTES <= COPY_BYTES);

/* Where one thread's copies come from, at K = 0. */
template <typename S>
struct Sources {
	const uint8_t *weights, *scales;
	uint32_t weights_step, scales_step; /* to the second tile of rows */
	TokenSources<S> tokens;
};

/* What one step along K multiplies. */
template <typename S>
struct Fragments {
	Weights<S> weights;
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

/* Weights and scales are copied as they lie. */
template <typename S>
DEVICE void start_copies(uint32_t stage, const Sources<S> &from, const device_matrix &matrix, uint32_t k_tile,
			 uint32_t tokens)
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
	copy_tokens(stage, from.tokens, k_tile, tokens);
	if (S::QUANTIZED && own_bytes < spans_in(format, 1) * record_bytes(format))
#pragma unroll
		for (uint32_t i = 0; i < S::WEIGHT_TILES; i++)
			cp_async_16(base + S::SCALES_OFFSET + i * PACK_MAX_SCALE_BYTES + own_bytes,
				    from.scales + (i * from.scales_step +
						   (k_tile * PACK_TILE >> format.span_shift) * record_bytes(format)),
				    CHUNK_BYTES);
}

/* Fills all stages but one. Every tile commits a group, if only an empty one, so that the count to wait for is a
 * constant. */
template <typename S>
DEVICE void start_pipeline(const gemm_params &p, const Work &work, const Sources<S> &from, const device_matrix &matrix)
{
	for (uint32_t k = 0; k < S::STAGES - 1; k++) {
		if (k < p.k_tiles)
			start_copies(k * S::STAGE_BYTES, from, matrix, k, work.tile.count);
		cp_async_commit();
	}
}

/* ---- From shared memory to registers ---- */

/* Returns what a lane gives to ldmatrix for the warp's first 16 tokens. */
template <typename S>
DEVICE uint32_t token_address(uint32_t stage, uint32_t step)
{
	const uint32_t lane = lane_id();

	return shared_address(shared_memory()) + stage + S::TOKENS_OFFSET +
	       swizzled(warp_first_token<S>() + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2);
}

/* The four matrices of A go down, then along K. Those of B go along K, then to the next eight tokens. */
template <typename S>
DEVICE void load_fragments(Fragments<S> &to, Decoder<S> &decoder, const gemm_params &p, uint32_t stage, Step step)
{
	const uint32_t lane = lane_id(), base = shared_address(shared_memory()) + stage, chunk = 2 * step.within;
	const uint32_t weights = base + swizzled(warp_first_row<S>() + lane % 16, chunk + lane / 16);
	const uint32_t tokens = token_address<S>(stage, step.within);

	if constexpr (S::QUANTIZED) {
		decode_weights(to.weights, decoder, p, shared_memory() + stage, step);
	} else {
#pragma unroll
		for (uint32_t i = 0; i < S::BANDS; i++)
			ldmatrix_x4(to.weights.fragments[i], weights + i * FRAGMENT * PACK_ROW_BYTES);
	}
#pragma unroll
	for (uint32_t i = 0; i < S::WARP_TOKENS / FRAGMENT; i++)
		ldmatrix_x4(to.tokens[i], tokens + i * FRAGMENT * PACK_ROW_BYTES);
}

/* ---- Arithmetic ---- */

template <typename S>
DEVICE void multiply_fragments(Sums<S> &sums, Decoder<S> &decoder, const Fragments<S> &f, const gemm_params &p,
			       const Work &work, Step step)
{
	Sums<S> &to = S::QUANTIZED ? decoder.unscaled : sums;

#pragma unroll
	for (uint32_t i = 0; i < S::BANDS; i++)
#pragma unroll
		for (uint32_t j = 0; j < S::WARP_TOKENS / 8; j++)
			mma(S::DTYPE, to.value[i][j], f.weights.fragments[i], f.tokens[j / 2][j % 2 * 2],
			    f.tokens[j / 2][j % 2 * 2 + 1]);
	if constexpr (S::QUANTIZED)
		promote_if_due(sums, decoder, f.weights, p, work, step);
}

/* Two pipelines overlap: copies run STAGES - 1 tiles ahead, and fragments one step ahead. The one barrier per tile
 * both publishes the next stage and frees the current one. A stage is named by its offset in shared memory. */
template <typename S>
DEVICE void multiply(Sums<S> &sums, const gemm_params &p, const Work &work, const Sources<S> &from,
		     const device_matrix &matrix)
{
	constexpr uint32_t LAST_STAGE = (S::STAGES - 1) * S::STAGE_BYTES, LAST_STEP = K_STEPS - 1;
	uint32_t stage = 0, free_stage = LAST_STAGE;
	Decoder<S> decoder = S::QUANTIZED ? decoder_for<S>(p, matrix) : Decoder<S>{};
	Fragments<S> fragments[2] = {};

	start_pipeline(p, work, from, matrix);
	cp_async_wait<S::STAGES - 2>();
	__syncthreads();
	load_fragments(fragments[0], decoder, p, stage, { 0, 0 });

#pragma unroll 1
	for (uint32_t k = 0; k < p.k_tiles; k++) {
		if (k + S::STAGES - 1 < p.k_tiles)
			start_copies(free_stage, from, matrix, k + S::STAGES - 1, work.tile.count);
		cp_async_commit();
#pragma unroll
		for (uint32_t step = 0; step < LAST_STEP; step++) {
			load_fragments(fragments[(step + 1) % 2], decoder, p, stage, { k, step + 1 });
			multiply_fragments(sums, decoder, fragments[step % 2], p, work, { k, step });
		}
		cp_async_wait<S::STAGES - 2>();
		__syncthreads();
		free_stage = stage;
		stage = stage == LAST_STAGE ? 0 : stage + S::STAGE_BYTES;
		if (k + 1 < p.k_tiles)
			load_fragments(fragments[0], decoder, p, stage, { k + 1, 0 });
		multiply_fragments(sums, decoder, fragments[LAST_STEP % 2], p, work, { k, LAST_STEP });
	}
}

/* Multiplies group `number` of a tile by 16 of the warp's tokens. */
template <typename S, typename G>
DEVICE void multiply_group(Sums<S> &sums, const Group<S, G> &group, uint32_t stage, uint32_t number,
			   uint32_t first_token)
{
	const uint32_t ones[] = { BF16_POWER<0>, BF16_POWER<0>, BF16_POWER<0>, BF16_POWER<0> };
	float products[2][S::BANDS][4] = {}, token_sums[2][4] = {};

#pragma unroll
	for (uint32_t step = 0; step < G::STEPS; step++) {
		uint32_t tokens[4];

		ldmatrix_x4(tokens, token_address<S>(stage, number * G::STEPS + step) + first_token * PACK_ROW_BYTES);
#pragma unroll
		for (uint32_t j = 0; j < 2; j++) {
#pragma unroll
			for (uint32_t i = 0; i < S::BANDS; i++)
				mma_bf16(products[j][i], group.fragments[i][step], tokens[2 * j], tokens[2 * j + 1]);
			if constexpr (G::TERMS == 2)
				mma_bf16(token_sums[j], ones, tokens[2 * j], tokens[2 * j + 1]);
		}
	}
#pragma unroll
	for (uint32_t term = 0; term < G::TERMS; term++)
#pragma unroll
		for (uint32_t i = 0; i < S::BANDS; i++)
#pragma unroll
			for (uint32_t j = 0; j < 2; j++)
				add_term(sums.value[i][first_token / 8 + j], term ? token_sums[j] : products[j][i],
					 group.factors[i][term]);
}

template <typename G, typename S>
DEVICE void multiply_groups(Sums<S> &sums, const gguf_format &format, uint32_t stage)
{
#pragma unroll 1
	for (uint32_t number = 0; number < G::PER_TILE; number++) {
		const Group<S, G> group = load_group<S, G>(format, shared_memory() + stage, number);

#pragma unroll
		for (uint32_t token = 0; token < S::WARP_TOKENS; token += FRAGMENT)
			multiply_group(sums, group, stage, number, token);
	}
}

/* The copies run ahead as in multiply(), but the fragments do not. */
template <typename S>
DEVICE void multiply_gguf(Sums<S> &sums, const gemm_params &p, const Work &work, const Sources<S> &from,
			  const device_matrix &matrix)
{
	start_pipeline(p, work, from, matrix);
#pragma unroll 1
	for (uint32_t k = 0; k < p.k_tiles; k++) {
		const uint32_t stage = k % S::STAGES * S::STAGE_BYTES, ahead = k + S::STAGES - 1;

		cp_async_wait<S::STAGES - 2>();
		__syncthreads();
		if (ahead < p.k_tiles)
			start_copies(ahead % S::STAGES * S::STAGE_BYTES, from, matrix, ahead, work.tile.count);
		cp_async_commit();
		with_group_shape(matrix.gguf,
				 [&](auto shape) { multiply_groups<decltype(shape)>(sums, matrix.gguf, stage); });
	}
	__syncthreads();
}

template <typename S>
DEVICE void gemm(const gemm_params &p)
{
	const Work work = find_work<S>(p, 0, p.tokens.n_tiles, blockIdx.x);

	if (work.tile.count == 0)
		return;

	const device_matrix matrix = p.matrices[work.tile.expert];
	const Sources<S> from = find_sources<S>(p, work, matrix); /* before the branch, so that their loads overlap */
	Sums<S> sums = {};

	if (matrix.layout != p.layout)
		return;
	if constexpr (S::GGUF)
		multiply_gguf(sums, p, work, from, matrix);
	else
		multiply(sums, p, work, from, matrix);
	if constexpr (S::QUANTIZED)
		apply_outer_scale(sums, matrix);

	/* The main loop's last barrier follows its last use of shared memory. */
	epilogue(p, work, sums, (float *)shared_memory(), [] { __syncthreads(); });
}

#define X(name, layout, tokens, rows, warps_down, stages)                                                              \
	extern "C" __global__ void __launch_bounds__(GEMM_THREADS, 2) moe_gemm_##name##_##tokens(const gemm_params p)  \
	{                                                                                                              \
		await_turn();                                                                                          \
		gemm<Shape<layout, tokens, rows, warps_down, (stages)>>(p);                                            \
	}
GEMM_KERNELS(X)
#undef X
