/* Weights on their way from a checkpoint to a back end, in terms that name no file format. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/dtype.h"
#include "common/error.h"

/* What matrices.read() gives for each weight. All but floats take one byte. */
enum coding {
	CODING_FLOAT, /* a value of the stack's dtype */
	CODING_E4M3,
	CODING_UINT8,
	CODING_UINT4, /* in the low nibble, like E2M1 */
	CODING_E2M1,
};

/* A type that holds every scale of a matrix exactly, so that a back end need not spend more. */
enum scale_type {
	SCALE_F32,
	SCALE_F16,
	SCALE_BF16,
	SCALE_E4M3,
	SCALE_E8M0,
};

static inline size_t scale_size(enum scale_type type)
{
	return type == SCALE_F32 ? 4 : type == SCALE_F16 || type == SCALE_BF16 ? 2 : 1;
}

static inline void scales_store(void *out, enum scale_type type, const float *scales, size_t n)
{
	static const enum dtype dtypes[] = { DTYPE_F32, DTYPE_F16, DTYPE_BF16, DTYPE_F8_E4M3 };

	if (type != SCALE_E8M0)
		dtype_from_f32(out, dtypes[type], scales, n);
	for (size_t i = 0; type == SCALE_E8M0 && i < n; i++)
		((uint8_t *)out)[i] = (uint8_t)(f32_bits(scales[i]) >> 23);
}

/* How a matrix's input is rounded under `--activations quantized`. Each token is rounded by itself, in F32, to nearest
 * with ties to even, saturating. amax is a group's largest magnitude, but at least ROUNDING_MIN_AMAX. A NaN stays one,
 * though E2M1 has none. */
enum rounding_kind {
	ROUNDING_NONE,
	ROUNDING_E4M3_STATIC,  /* e4m3(x / scale) * scale */
	ROUNDING_E4M3_DYNAMIC, /* e4m3(x / s) * s, where s = amax / 448 */
	ROUNDING_NVFP4,	       /* e2m1(x / s) * s, or 0 if s is, where s = e4m3(amax / 6 / scale) * scale */
};

struct rounding {
	enum rounding_kind kind;
	uint32_t group; /* consecutive inputs with one amax: all of them or 128 for E4M3, and 16 for NVFP4 */
	float scale;
};

#define ROUNDING_MIN_AMAX 1e-10f

/* One matrix's weights are
 *
 *     W[row][col] = (code[row][col] - zero[row][col / group]) * scale[row][col / group] * outer_scale
 *
 * and column `col` meets the input
 *
 *     rounding(x * input_scale)[input_order[col]]
 *
 * Only integer codings have a zero. CODING_FLOAT uses no other field. */
struct quantization {
	enum coding coding;
	enum scale_type scale_type;
	uint32_t group;	 /* `cols`, or else a multiple of 16; the last group of a row may be short */
	bool asymmetric; /* otherwise every zero is 8 or 128, the middle of the range */
	float outer_scale;

	const float *input_scale;    /* [cols], or NULL */
	const uint32_t *input_order; /* [cols], a permutation; or NULL */
	struct rounding rounding;
};

/* A stack of matrices of one shape, each [rows = outputs][cols = inputs]. They are pulled in pieces, so that a back end
 * can pack them, or take a shard of them, without a second whole copy in memory. Both functions may be called from
 * several threads at once. Ask for megabytes at a time: the source may be transposed. */
struct matrices {
	enum dtype dtype; /* BF16, F16 or F32: of the matrices that are not quantized */
	uint32_t rows, cols;
	const struct quantization *quantization; /* one for each matrix, or NULL if none is quantized */

	/* Stores rows [first_row, first_row + n_rows) of matrix `index` densely at `out`. */
	int (*read)(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
		    struct error *err);
	/* Stores [n_rows][groups] scales of a quantized matrix, and as many zeros if it is asymmetric. A zero may be 16
	 * in CODING_UINT4. */
	int (*read_scales)(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
			   float *scales, uint8_t *zeros, struct error *err);
	const void *source;
	/* Or NULL. Lets the source start on a matrix that will soon be read. */
	void (*will_read)(const struct matrices *stack, uint32_t index);
};

/* Call it on starting to read each of `count` matrices, so that a disk works while they are packed. */
static inline void matrices_read_ahead(const struct matrices *stack, uint32_t index, uint32_t count)
{
	const uint32_t lead = 2;

	for (uint32_t i = index ? index + lead : 0; stack->will_read && i <= index + lead && i < count; i++)
		stack->will_read(stack, i);
}

/* Never NULL. */
static inline const struct quantization *matrix_quantization(const struct matrices *stack, uint32_t index)
{
	static const struct quantization none = { CODING_FLOAT,		  SCALE_F32, 0, false, 1, NULL, NULL,
						  { ROUNDING_NONE, 0, 0 } };

	return stack->quantization ? &stack->quantization[index] : &none;
}
