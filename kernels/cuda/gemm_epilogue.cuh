/* What a GEMM's warpgroup does with its sums: scales them, adds the bias and the adapters' updates, activates and
 * stores.
 *
 * A thread's sums are scattered over many tokens, so they pass through shared memory, from where a warp writes whole
 * lines. They do so a piece at a time, whose shape is P. A thread that holds a gate also holds its up, so SwiGLU is
 * applied in registers on the way in. Other activations, and any that must wait for an update, are applied to the piece
 * where it lies, with the same arithmetic.
 */
#pragma once

#include "kernels/cuda/activation.cuh"
#include "kernels/cuda/gemm_shape.cuh"

/* ---- From registers to shared memory ---- */

/* For a lane's upper and lower row in each band. */
template <typename P>
struct RowTerms {
	float scale[2], bias[P::BANDS][2];
};

template <typename P>
DEVICE RowTerms<P> load_row_terms(const gemm_params &p, const Work &work, const device_matrix &matrix)
{
	const uint32_t rows = p.row_tiles * PACK_TILE, own = work.first_row + warp_first_row<P>() + quad_id();
	RowTerms<P> terms = {
		{ P::QUANTIZED ? matrix.outer_scale[0] : 1.0F, P::QUANTIZED ? matrix.outer_scale[1] : 1.0F }, {}
	};

	if (p.bias && own < rows)
#pragma unroll
		for (uint32_t i = 0; i < 2 * P::BANDS; i++)
			terms.bias[i / 2][i % 2] = p.bias[(uint64_t)work.tile.expert * rows + own + 8 * i];
	return terms;
}

/* A token's results lie by packed row, and an activated one takes the place of its gate. */
template <bool SWIGLU, typename P, typename S>
DEVICE void transpose(float *results, const Sums<S> &sums, uint32_t piece, const RowTerms<P> &terms,
		      const activation &a)
{
	float *own = results + (warp_first_token<P>() + lane_in_quad() * 2) * P::RESULT_PITCH + warp_first_row<P>() +
		     quad_id();

	Sums<P>::each_block([&](uint32_t i, uint32_t j) {
		const float(&block)[4] = sums.value[i][piece * (P::WARP_TOKENS / 8) + j];

#pragma unroll
		for (uint32_t token = 0; token < 2; token++) {
			const float upper = fmaf(block[token], terms.scale[0], terms.bias[i][0]);
			const float lower = fmaf(block[2 + token], terms.scale[1], terms.bias[i][1]);
			float *to = own + (j * 8 + token) * P::RESULT_PITCH + i * FRAGMENT;

			if constexpr (SWIGLU) {
				to[0] = CappedSwish::of(a, upper) * CappedSwish::of_up(a, lower);
			} else {
				to[0] = upper;
				to[PACK_GATE_RUN] = lower;
			}
		}
	});
}

/* ---- In shared memory ---- */

/* Adds factor * B (A x) to 16 tokens, which are the instruction's A operand here. A warp takes every fourth run of
 * eight rows, so all of its runs belong to one part. As in shrink.cu, the operands are permuted alike along K. */
template <typename S>
DEVICE void add_updates(float *results, const gemm_params &p, const token_tile &fragment, uint32_t first_row)
{
	constexpr uint32_t RUNS = S::ROWS / PACK_GATE_RUN / GEMM_WARPS;
	const uint32_t part_bits = p.gate == GATE_INTERLEAVED, target = p.updates.target + (group_warp() & part_bits);
	const uint32_t part_runs = p.row_tiles * (PACK_TILE / PACK_GATE_RUN) >> part_bits;
	const uint2 *upper = (const uint2 *)shrunk_input(p.updates, place_of(fragment, quad_id()), target);
	const uint2 *lower = (const uint2 *)shrunk_input(p.updates, place_of(fragment, quad_id() + 8), target);
	float *own = results + quad_id() * S::RESULT_PITCH + group_warp() * PACK_GATE_RUN + lane_in_quad() * 2;

	auto add = [&](const Update &update, float factor, uint32_t members) {
		const uint32_t vectors = update.rank / 4;
		const uint2 *b =
			(const uint2 *)update.b + (uint64_t)fragment.expert * part_runs * PACK_GATE_RUN * vectors;
		float sums[RUNS][4] = {};

#pragma unroll 1
		for (uint32_t k = 0; k < vectors; k += 4) {
			const uint2 u = __ldg(upper + k + lane_in_quad()), l = __ldg(lower + k + lane_in_quad());

#pragma unroll
			for (uint32_t i = 0; i < RUNS; i++) {
				const uint32_t run =
					(first_row / PACK_GATE_RUN + group_warp() + i * GEMM_WARPS) >> part_bits;
				const uint32_t row = smaller(run, part_runs - 1) * PACK_GATE_RUN + quad_id();
				const uint2 ranks = __ldg(b + (row * vectors + k + lane_in_quad()));

				mma(S::DTYPE, sums[i], { u.x, l.x, u.y, l.y }, ranks.x, ranks.y);
			}
		}
#pragma unroll
		for (uint32_t r = 0; r < 4; r++)
			if (members >> (quad_id() + r / 2 * 8) & 1)
#pragma unroll
				for (uint32_t i = 0; i < RUNS; i++)
					own[r / 2 * 8 * S::RESULT_PITCH + i * GEMM_WARPS * PACK_GATE_RUN + r % 2] +=
						factor * sums[i][r];
	};
	for_each_update(p.tokens, p.updates, fragment, target, add);
}

/* A thread keeps four columns of the output, and walks down the tokens. */
struct Columns {
	uint32_t row; /* of the results */
	uint32_t first_token, token_step;

	/* These point at its columns for the tile's first token. Each is null if the output lacks that precision, or if
	 * the columns overhang the weights. */
	float *exact;
	uint16_t *narrow;
};

template <typename P>
DEVICE Columns own_columns(const gemm_params &p, const Work &work)
{
	const uint32_t part_bits = p.gate == GATE_INTERLEAVED, across = P::ROWS / 4,
		       thread = group_thread() << part_bits;
	const uint32_t column = (thread % across >> part_bits) * 4;
	const uint32_t row = column + part_bits * (column / PACK_GATE_RUN * PACK_GATE_RUN);
	const uint64_t at = (uint64_t)work.tile.first * p.output.pitch + (work.first_row >> part_bits) + column;
	const bool exist = work.first_row + row < p.row_tiles * PACK_TILE;

	return { row, thread / across, GEMM_THREADS / across << part_bits,
		 exist && p.output.exact ? p.output.exact + at : nullptr,
		 exist && p.output.narrow ? p.output.narrow + at : nullptr };
}

/* A piece's tokens are [first, first + count) of the tile. */
struct Piece {
	uint32_t first, count;
};

template <typename Curve, typename P>
DEVICE void activate(float *results, const gemm_params &p, const Columns &own, Piece piece)
{
	const activation &a = p.activation;

#pragma unroll 1
	for (uint32_t t = own.first_token; t < piece.count; t += own.token_step) {
		float4 *place = (float4 *)(results + t * P::RESULT_PITCH + own.row);
		float4 up = place[p.gate == GATE_INTERLEAVED ? PACK_GATE_RUN / 4 : 0], v = *place;

		if (p.gate == GATE_IN_OUTPUT && own.exact)
			v = *(const float4 *)(own.exact + (piece.first + t) * p.output.pitch);
#pragma unroll Curve::UNROLL
		for (uint32_t i = 0; i < 4; i++) { /* Registers cannot be indexed, so the values rotate. */
			v = { v.y, v.z, v.w, Curve::of(a, v.x) * (p.gate == GATE_NONE ? 1.0F : Curve::of_up(a, up.x)) };
			up = { up.y, up.z, up.w, up.x };
		}
		*place = v;
	}
}

/* ---- From shared to global memory ---- */

template <typename P>
DEVICE void store_token(const float *results, const gemm_params &p, const Columns &own, Piece piece, uint32_t token)
{
	const float4 v = *(const float4 *)(results + token * P::RESULT_PITCH + own.row);
	const uint32_t at = (piece.first + token) * p.output.pitch;

	if (token < piece.count && own.exact)
		store_global(own.exact + at, bits_of(v.x, v.y, v.z, v.w));
	if (token < piece.count && own.narrow)
		store_global(own.narrow + at,
			     uint2{ narrow_pair(v.x, v.y, P::DTYPE), narrow_pair(v.z, v.w, P::DTYPE) });
}

/* A thread takes two tokens in a turn, if the piece has so many for it. A small gated piece has just one turn. */
template <typename P, bool GATED>
DEVICE void store_piece(const float *results, const gemm_params &p, const Columns &own, Piece piece)
{
	constexpr uint32_t GATED_STEP = GEMM_THREADS * 8 / P::ROWS, TURN = P::TOKENS > GATED_STEP ? 2 : 1;
	const uint32_t step = GATED ? GATED_STEP : own.token_step;
	uint32_t done = 0;

#pragma unroll 1
	do {
#pragma unroll
		for (uint32_t i = 0; i < TURN; i++)
			store_token<P>(results, p, own, piece, done + i * step + own.first_token);
		done += TURN * step;
	} while (!(GATED && TURN * GATED_STEP == P::TOKENS) && done < piece.count);
}

/* ---- The whole ---- */

template <typename P>
DEVICE Piece piece_of(const token_tile &tile, uint32_t number)
{
	return { number * P::TOKENS, smaller(tile.count - number * P::TOKENS, P::TOKENS) };
}

/* Registers cannot be indexed, so the loop is unrolled. */
template <typename P, typename S, typename Synchronize>
DEVICE void finish_swiglu(const gemm_params &p, const Work &work, const Sums<S> &sums, const RowTerms<P> &terms,
			  const Columns &own, float *results, Synchronize synchronize)
{
#pragma unroll
	for (uint32_t number = 0; number < S::TOKENS / P::TOKENS; number++) {
		if (number * P::TOKENS >= work.tile.count)
			break;
		transpose<true>(results, sums, number, terms, p.activation);
		synchronize();
		store_piece<P, true>(results, p, own, piece_of<P>(work.tile, number));
		synchronize();
	}
}

template <typename P, typename S, typename Synchronize>
DEVICE void finish_any(const gemm_params &p, const Work &work, const Sums<S> &sums, const RowTerms<P> &terms,
		       const Columns &own, float *results, Synchronize synchronize)
{
#pragma unroll 1
	for (uint32_t number = 0; number < S::TOKENS / P::TOKENS && number * P::TOKENS < work.tile.count; number++) {
		const Piece piece = piece_of<P>(work.tile, number);

#pragma unroll
		for (uint32_t i = 0; i < S::TOKENS / P::TOKENS; i++)
			if (i == number)
				transpose<false>(results, sums, i, terms, p.activation);
		synchronize();
		if (p.updates.adapters) {
#pragma unroll 1
			for (uint32_t first = 0; first < piece.count; first += FRAGMENT)
				add_updates<P>(results + first * P::RESULT_PITCH, p,
					       fragment_of(work.tile, piece.first + first), work.first_row);
			synchronize();
		}
		if (p.activation.kind != ACTIVATION_IDENTITY)
			with_curve(p.activation.kind,
				   [&](auto curve) INLINED { activate<decltype(curve), P>(results, p, own, piece); });
		store_piece<P, false>(results, p, own, piece);
		synchronize();
	}
}

/* For one warpgroup, for which synchronize() is a barrier. No thread may still be using `results`, and none is when
 * this returns. */
template <typename P, typename S, typename Synchronize>
DEVICE void epilogue(const gemm_params &p, const Work &work, const device_matrix &matrix, const Sums<S> &sums,
		     float *results, Synchronize synchronize)
{
	const RowTerms<P> terms = load_row_terms<P>(p, work, matrix);
	const Columns own = own_columns<P>(p, work);

	if (p.activation.kind == ACTIVATION_SWIGLU && p.gate == GATE_INTERLEAVED && !p.updates.adapters)
		finish_swiglu(p, work, sums, terms, own, results, synchronize);
	else
		finish_any(p, work, sums, terms, own, results, synchronize);
}
