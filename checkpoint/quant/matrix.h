/* Where a matrix lies within its tensors, and how a stack of them is read as struct matrices promises. */
#pragma once

#include "checkpoint/container/grid.h"
#include "checkpoint/layer/pool.h"
#include "checkpoint/quant/scheme.h"

/* Each matrix has its own tensors, and so its own format. */
struct matrix {
	struct grid values;	      /* floats, or packed codes */
	uint32_t first_row, row_step; /* its rows among the stored ones, which may be those of two matrices */

	const struct scheme *scheme; /* NULL unless it is quantized */
	struct grid scales, zeros;
	struct quantization quantization;
};

/* The narrowest dtype that holds every unquantized value of `count` matrices; BF16 if there is none. */
enum dtype matrix_common_dtype(const struct matrix *matrices, size_t count);

/* The array must outlive the result. `dtype` is that of every unquantized matrix, or F32. */
int matrix_stack(const struct matrix *matrices, uint32_t count, enum dtype dtype, uint32_t rows, uint32_t cols,
		 struct pool *pool, struct matrices *ret, struct error *err);

/* Stores [n_rows][groups] zeros. */
int matrix_read_zeros(const struct matrix *matrix, uint32_t first_row, uint32_t n_rows, uint32_t groups, uint8_t *out,
		      struct error *err);
