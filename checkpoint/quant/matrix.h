/* Where a matrix lies within its tensors, and how a stack of them is read as struct matrices promises. */
#pragma once

#include "checkpoint/container/grid.h"
#include "checkpoint/quant/scheme.h"
#include "common/pool.h"

/* Each matrix has its own tensors, and so its own format. */
struct matrix {
	struct grid values;	      /* floats, or packed codes */
	uint32_t first_row, row_step; /* its rows among the stored ones, which may be those of two matrices */
	uint32_t per_tensor; /* Each of its tensors holds so many of the stack's matrices: one, or all in order. */

	const struct scheme *scheme; /* NULL for floats and for GGUF, whose blocks hold their own scales */
	struct grid scales, zeros;
	struct quantization quantization; /* zeroed if the matrix is given as floats */
};

/* Returns the narrowest dtype that holds every unquantized value of `count` matrices, or BF16 if all are quantized. */
enum dtype matrix_common_dtype(const struct matrix *matrices, size_t count);

/* Presents the matrices as one struct matrices. The array must outlive the result. `dtype` is that of every unquantized
 * matrix, or F32. */
int matrix_stack(const struct matrix *matrices, uint32_t count, enum dtype dtype, uint32_t rows, uint32_t cols,
		 struct pool *pool, struct matrices *ret, struct error *err);

/* Unpacks the zero points of some rows, and stores them as [n_rows][groups]. */
int matrix_read_zeros(const struct matrix *matrix, uint32_t first_row, uint32_t n_rows, uint32_t groups, uint8_t *out,
		      struct error *err);

/* Returns the tensor that holds the values of a matrix, in a stack that matrix_stack() made. */
static inline const struct tensor *matrix_tensor(const struct matrices *stack, uint32_t index)
{
	return ((const struct matrix *)stack->source)[index].values.tensor;
}
