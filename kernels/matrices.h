/* Weights on their way from a checkpoint to a back end, in terms that name no file format. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/buffers.h"
#include "common/dtype.h"
#include "common/error.h"

/* What matrices.read() gives for each weight. A code takes one byte, and lies in its low bits. Identities hash these
 * numbers, so new codings go at the end. */
enum coding {
	CODING_FLOAT, /* a value of the stack's dtype */
	CODING_E4M3,
	CODING_UINT8,
	CODING_UINT4,
	CODING_E2M1,
	CODING_UINT2,
	CODING_UINT3,
	CODING_UINT5,
	CODING_UINT6,
	CODING_NL4, /* an index into NL4_VALUES */
	N_CODINGS,
};

/* The non-linear 4-bit levels of GGUF's IQ4_NL and IQ4_XS. */
#define NL4_VALUES -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113

/* The coding must not be CODING_FLOAT. */
static inline uint32_t coding_bits(enum coding coding)
{
	static const uint8_t bits[N_CODINGS] = { 0, 8, 8, 4, 4, 2, 3, 5, 6, 4 };

	return bits[coding];
}

/* A code whose bits do not divide a byte is stored in two parts. This returns the size of the lower. */
static inline uint32_t coding_low_bits(enum coding coding)
{
	return 1U << (31 - __builtin_clz(coding_bits(coding)));
}

static inline bool coding_is_uint(enum coding coding)
{
	return coding == CODING_UINT8 || coding == CODING_UINT4 || (coding >= CODING_UINT2 && coding <= CODING_UINT6);
}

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
	bool power_of_two; /* For ROUNDING_E4M3_DYNAMIC: s is rounded up to a power of two. */
};

#define ROUNDING_MIN_AMAX 1e-10f

/* The number of columns in a supergroup. */
#define SUPERGROUP 256

/* One matrix's weights are
 *
 *     W[row][col] = ((code - zero) * scale * scale_multiplier + offset * offset_multiplier) * outer_scale
 *
 * with the numbers of the struct weight_group for [row][col / group], and column `col` meets the input
 *
 *     rounding(x * input_scale)[input_order[col]]
 *
 * CODING_FLOAT uses no other field. */
struct quantization {
	enum coding coding;
	enum scale_type scale_type;
	uint32_t group;	 /* This is `cols` or a multiple of 16. The last group of a row may be short. */
	bool asymmetric; /* Each group has its own zero. Only UINT4 and UINT8 can be asymmetric. */
	float outer_scale;

	const float *input_scale;    /* This has `cols` factors, or is NULL. */
	const uint32_t *input_order; /* This is a permutation of `cols`, or NULL. */
	struct rounding rounding;

	/* These two are for GGUF's types. They need F16 scales, and whole groups of 16 or 32 columns. */
	bool has_offsets; /* Each group adds an offset, and has no zero. Only UINT2, UINT4 and UINT5 can have them. */

	/* The groups of each supergroup have the same scale and the same offset, and differ in their multipliers. A row
	 * is whole supergroups. The coding is NL4 or UINT2 to UINT6, and is not asymmetric. */
	bool has_multipliers;
};

/* Returns the zero of every group, for a matrix that is not asymmetric. */
static inline uint8_t fixed_zero(const struct quantization *q)
{
	return coding_is_uint(q->coding) && !q->has_offsets ? (uint8_t)(1 << (coding_bits(q->coding) - 1)) : 0;
}

/* The numbers that a group of one row's weights share. Those that the matrix does not have are undefined, and count as
 * an offset of 0, multipliers of 1 and the fixed_zero(). */
struct weight_group {
	float scale, offset; /* The scale type holds both exactly. */
	int8_t scale_multiplier, offset_multiplier;
	uint8_t zero; /* This may be 16 in CODING_UINT4. */
};

/* Returns the least memory that holds a quantized row of that many columns. */
static inline uint64_t quantized_row_bytes(const struct quantization *q, uint64_t cols)
{
	const uint64_t groups = (cols + q->group - 1) / q->group,
		       scales = q->has_multipliers ? cols / SUPERGROUP : groups;

	return (cols * coding_bits(q->coding) + 7) / 8 + groups * q->asymmetric +
	       (scales * scale_size(q->scale_type) + groups * q->has_multipliers) * (1 + q->has_offsets);
}

/* Some rows and columns of a matrix. Neither count is 0. */
struct submatrix {
	uint32_t first_row, n_rows, first_col, n_cols;
};

/* Returns the same rows, with the groups of `group` columns that the part touches in place of its columns. */
static inline struct submatrix submatrix_in_groups(struct submatrix part, uint32_t group)
{
	const uint32_t first = part.first_col / group, last = (part.first_col + part.n_cols - 1) / group;

	return (struct submatrix){ part.first_row, part.n_rows, first, last - first + 1 };
}

/* Arrays that each have an element for every row of a submatrix. */
struct lines {
	uint8_t *data;
	size_t pitch; /* the bytes from one line to the next */
};

static inline uint8_t *line_at(struct lines lines, size_t index)
{
	return lines.data + index * lines.pitch;
}

/* The result's data is NULL if memory runs out. */
static inline struct lines lines_take(struct buffers *buffers, size_t count, size_t size)
{
	return (struct lines){ (uint8_t *)buffers_take(buffers, count * size), size };
}

/* A submatrix, transposed but otherwise as it is stored. Its codes are still packed in bytes, in any order, and its
 * scales have their own type. What the matrix does not have is undefined. */
struct columns {
	/* Floats have a line for each column. Codes have a line for each byte of a stored row. */
	struct lines values;

	/* These say for each column where its code's coding_low_bits() start, and where the rest does. Position p is
	 * bit p % 8 of the bytes in line p / 8. */
	uint32_t *low_bits, *high_bits;
	uint8_t flip; /* This is XORed with the low bits. */

	/* These have a line for each group that the submatrix touches. With multipliers, the scales and the offsets
	 * have one for each supergroup instead. */
	struct lines scales, offsets, zeros, scale_multipliers, offset_multipliers;
};

/* A stack of matrices of one shape, each [rows = outputs][cols = inputs]. They are pulled in pieces, so that a back end
 * can pack them, or take a shard of them, without a second whole copy in memory. The functions may be called from
 * several threads at once. Ask for rows by the megabyte: the source may be transposed. */
struct matrices {
	enum dtype dtype; /* BF16, F16 or F32: of the matrices that are not quantized */
	uint32_t rows, cols;
	const struct quantization *quantization; /* one for each matrix, or NULL if none is quantized */

	/* Stores rows [first_row, first_row + n_rows) of matrix `index` densely at `out`. */
	int (*read)(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
		    struct error *err);
	/* Stores the [n_rows][groups] groups of a quantized matrix. */
	int (*read_groups)(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
			   struct weight_group *out, struct error *err);
	const void *source;
	/* Or NULL. Lets the source start on a matrix that will soon be read. */
	void (*will_read)(const struct matrices *stack, uint32_t index);

	/* Or NULL. This is a faster way to the same weights, for matrices_read_columns(). *ret starts zeroed. */
	int (*read_columns)(const struct matrices *stack, uint32_t index, struct submatrix part,
			    struct buffers *buffers, struct columns *ret, struct error *err);
	/* The source stores column after column, so read_columns() is at its fastest on a few columns of many rows. No
	 * such matrix has multipliers. */
	bool transposed;
};

/* Reads part of a quantized matrix, or of any matrix in a transposed stack. The result lies in the buffers. */
int matrices_read_columns(const struct matrices *stack, uint32_t index, struct submatrix part, struct buffers *buffers,
			  struct columns *ret, struct error *err);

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
	static const struct quantization none = {
		CODING_FLOAT, SCALE_F32, 0, false, 1, NULL, NULL, { ROUNDING_NONE, 0, 0, false }, false, false,
	};

	return stack->quantization ? &stack->quantization[index] : &none;
}
