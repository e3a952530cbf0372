/* The GEMM for a row or two of F32 and quantized weights. Expanding a chunk would cost about as much as multiplying it,
 * so each weight goes from memory to its multiply-add in registers. The sums are those of tile.h, in the same order.
 *
 * This needs 16 lanes, so that one register holds the values of all 4-bit codes. With fewer lanes, or with zero points,
 * decoding lane by lane takes more instructions than it saves. */
#pragma once

#include "kernels/cpu/simd/expand.h"
#include "kernels/cpu/simd/panel.h"

#define DIRECT_ROWS 2
#define HALF_RUN (RUN_INPUTS / 2)

/* The family supplies this. It looks only at the low four bits of each index. */
static inline vec vec_look_up(vec table, uvec indices);

/* What is constant in one instance of the kernel. UINT4 stands for all 4-bit codings, which differ in their table. */
struct direct_kind {
	enum coding coding;
	int rows;
};

static inline vec nibble_values(enum coding coding)
{
	if (coding == CODING_UINT4)
		return (vec){ -8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7 };
	return coding == CODING_NL4 ? (vec){ NL4_VALUES } : (vec){ E2M1_DOUBLED };
}

TEMPLATE vec decode_input(enum coding coding, vec table, const char *lines, size_t input, size_t v)
{
	if (coding == CODING_UINT4) {
		const uvec bytes = vec_load_u8(lines + (input / 8 * 4 + input % 4) * PANEL_WIDTH + v * LANES);

		return vec_look_up(table, bytes >> (input & 4));
	}
	if (coding == CODING_UINT8)
		return __builtin_convertvector((ivec)vec_load_u8(lines + input * PANEL_WIDTH + v * LANES) - 128, vec);

	const hvec pairs = vec_load(hvec, lines + (input / 2 * PANEL_VECTORS + v) * sizeof pairs);
	return vec_from_f16(pairs << (input % 2 ? 0 : 8) >> 1 & E4M3_IN_F16);
}

/* Multiplies the inputs from `first` on, whose weights start at `lines`. */
TEMPLATE void multiply_half_run(struct direct_kind kind, vec table, const char *lines, float *const *in, size_t first,
				struct strip *chains)
{
	UNROLL
	for (size_t step = 0; step < HALF_RUN; step++) {
		const size_t input = step ^ 1;

		if (step * CACHE_LINE <= HALF_RUN / 8 * coding_bits(kind.coding) * PANEL_WIDTH)
			__builtin_prefetch(lines + step * CACHE_LINE + LEAD_BYTES);
		UNROLL
		for (int v = 0; v < PANEL_VECTORS; v++) {
			const vec weights = decode_input(kind.coding, table, lines, input, v);

			UNROLL
			for (int i = 0; i < kind.rows; i++)
				chains[i].v[v] =
					vec_accumulate(chains[i].v[v], weights, vec_splat(in[i][first + input]));
		}
	}
}

TEMPLATE void promote_chains(int rows, const struct packed *weights, const struct run *run, int half,
			     struct strip *chains, struct strip *sums)
{
	UNROLL
	for (int v = 0; v < PANEL_VECTORS; v++) {
		const vec scale = head_scale(weights, run->head, head_index(weights, run, half, v));

		UNROLL
		for (int i = 0; i < rows; i++) {
			sums[i].v[v] = vec_fma(chains[i].v[v], scale, sums[i].v[v]);
			chains[i].v[v] = (vec){ 0 };
		}
	}
}

TEMPLATE void multiply_directly_as(struct direct_kind kind, const struct gemm *gemm, const char *panel,
				   struct strip *restrict sums)
{
	const struct packed *weights = gemm->weights;
	const size_t block = chunk_block(weights), half_size = HALF_RUN / 8 * coding_bits(kind.coding) * PANEL_WIDTH;
	const vec table = nibble_values(weights->coding);
	struct strip chains[DIRECT_ROWS] = { 0 };
	struct run run = run_at(weights, panel, 0);

	for (size_t first = 0, end = HALF_RUN; first < weights->inputs; first = end, end += HALF_RUN) {
		const int half = first % RUN_INPUTS != 0;

		multiply_half_run(kind, table, run.lines + half * half_size, gemm->in, first, chains);
		if ((end & (block - 1)) == 0 || end == weights->inputs)
			promote_chains(kind.rows, weights, &run, half, chains, sums);
		if (half)
			run_advance(weights, &run);
	}
}

TEMPLATE void multiply_directly(int rows, const struct gemm *gemm, const char *panel, struct strip *sums)
{
	if (gemm->weights->coding == CODING_E4M3)
		multiply_directly_as((struct direct_kind){ CODING_E4M3, rows }, gemm, panel, sums);
	else if (gemm->weights->coding == CODING_UINT8)
		multiply_directly_as((struct direct_kind){ CODING_UINT8, rows }, gemm, panel, sums);
	else
		multiply_directly_as((struct direct_kind){ CODING_UINT4, rows }, gemm, panel, sums);
}

static bool suits_direct_gemm(const struct gemm *gemm)
{
	const struct packed *weights = gemm->weights;
	const uint32_t bits = coding_bits(weights->coding);

	return gemm->rows <= DIRECT_ROWS && (bits == 4 || bits == 8) && !weights->head.zeros &&
	       !weights->head.offsets && weights->inputs % HALF_RUN == 0;
}

static void run_direct_gemm(const struct gemm *gemm)
{
	for (uint32_t first = gemm->first; first < gemm->end; first += PANEL_WIDTH) {
		struct strip sums[DIRECT_ROWS] = { 0 };

		if (gemm->rows == 1)
			multiply_directly(1, gemm, packed_panel(gemm->weights, first), sums);
		else
			multiply_directly(2, gemm, packed_panel(gemm->weights, first), sums);
		store_panel(gemm, first, sums);
	}
}
