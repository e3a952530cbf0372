/* A kernel family: the inner loops for one instruction set. Every row that they are given starts on a cache line and is
 * padded to whole ones. They may overwrite the padding, and no result depends on it. */
#pragma once

#include "kernels/cpu/low_rank.h"
#include "kernels/cpu/packed.h"
#include "kernels/layer.h"

/* The most rows in one gemm(). Enough to hide the reading and the expanding of the weights. */
#define GEMM_MAX_ROWS 96

/* out[row] = weights * in[row] + bias, for some of the outputs. The weights' input rule is the caller's business. */
struct gemm {
	const struct packed *weights;
	uint32_t first, end; /* of the outputs: multiples of the family's panel_width, or the matrix's end */
	uint32_t rows;	     /* 1 to GEMM_MAX_ROWS */
	float *const *in, *const *out;
	bool in_bf16; /* The rows came from round_to_bf16(). Only a matrix of BF16 with full panels takes such rows. */
	bool bypass_cache; /* The output will not be read soon. */
};

typedef void gemm_fn(const struct gemm *gemm);

struct family {
	const char *name;
	uint32_t lanes, panel_width;
	gemm_fn *gemm;	   /* This takes rows of F32. */
	gemm_fn *dot_gemm; /* This takes rows of bytes, for a matrix with a dot_group. It may be NULL. */
	bool takes_bf16;   /* gemm() is twice as fast on rows of BF16, and gives the bits that it gives for them in F32.
			    */

	/* low_ranks[row] = A * in[row], and then out[row] += factor * B * low_ranks[row]. `first` and `end` are as in
	 * struct gemm. */
	void (*multiply_by_a)(const struct low_rank_product *product, float *const *in);
	void (*add_product_of_b)(const struct low_rank_product *product, uint32_t first, uint32_t end,
				 float *const *out);

	/* up = activation(gate, up). `gate` is not read if the activation has none. */
	void (*activate)(const struct activation *activation, const float *gate, float *up, uint32_t length);
	/* `out` may be `in`. */
	void (*round)(const struct rounding *rounding, float *out, const float *in, uint32_t length);
	/* Makes a row of bytes for a matrix with a dot_group: by its NVFP4 rounding, or else the nearest of -127 to 127
	 * times a group's largest magnitude / 127. */
	void (*round_to_bytes)(const struct packed *weights, float *out, const float *in);
	/* Returns whether that changed no value. */
	bool (*round_to_bf16)(float *out, const float *in, uint32_t length);
	/* out = weights[0] * terms[0] + weights[1] * terms[1] + ..., in order. `out` may be one of the terms. */
	void (*combine)(float *out, const float *const *terms, const float *weights, uint32_t n_terms, uint32_t length);
};

extern const struct family family_avx512, family_avx2, family_neon, family_portable;
gemm_fn dot_gemm_avx512_vnni, dot_gemm_avx512, dot_gemm_avx_vnni, dot_gemm_avx2, dot_gemm_neon_i8mm, dot_gemm_neon;

#define MAX_FAMILIES 7

/* Lists the families that this processor runs, and returns their number. The best is first, and `portable` last. */
size_t family_list(struct family families[MAX_FAMILIES]);
