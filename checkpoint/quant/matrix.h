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

static inline uint32_t matrix_stored_row(const struct matrix *matrix, uint32_t row)
{
	return matrix->first_row + row * matrix->row_step;
}

/* Narrows a grid that has a row for each stored row to the rows of this matrix. */
static inline struct grid matrix_own_rows(const struct matrix *matrix, struct grid grid)
{
	grid.first += matrix->first_row * grid.row_step;
	grid.row_step *= matrix->row_step;
	return grid;
}

/* Gives each of n nibbles a byte. */
void unpack_nibbles(uint8_t *restrict out, const uint8_t *in, size_t n);

/* Returns the tensor that holds the values of a matrix, in a stack that matrix_stack() made. */
static inline const struct tensor *matrix_tensor(const struct matrices *stack, uint32_t index)
{
	return ((const struct matrix *)stack->source)[index].values.tensor;
}
