/* What the GEMMs for floats and for bytes share. */
#pragma once

#include "kernels/arena.h"
#include "kernels/cpu/simd/vector.h"

/* How far ahead weights are fetched. Hardware prefetchers do not run far enough ahead of a loop that computes much for
 * each cache line. */
#define LEAD_BYTES 8192

/* A row's sums for a panel. */
struct strip {
	vec v[PANEL_VECTORS];
};

/* Writes each row's results for the panel whose first output is `first`. */
static void store_panel(const struct gemm *gemm, size_t first, const struct strip *sums)
{
	const struct packed *weights = gemm->weights;
	const float *bias = packed_array(weights, weights->bias), factor = weights->factor;
	const size_t vectors = DIV_ROUND_UP(MIN(weights->panel_width, gemm->end - first), LANES);
	const bool bypass_cache = gemm->bypass_cache;

	for (uint32_t i = 0; i < gemm->rows; i++) {
		vec *out = (vec *)(gemm->out[i] + first);

		for (size_t v = 0; v < vectors; v++) {
			vec product = sums[i].v[v] * factor;

			if (bias)
				product += ((const vec *)(bias + first))[v];
			if (bypass_cache)
				vec_stream(out + v, product);
			else
				out[v] = product;
		}
	}
}
