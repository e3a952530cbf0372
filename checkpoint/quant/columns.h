/* Reads part of a matrix by columns, as struct columns describes them. */
#pragma once

#include "checkpoint/quant/matrix.h"

/* This is matrices.read_columns() for a stack that matrix_stack() made. */
int matrix_read_columns(const struct matrices *stack, uint32_t index, struct submatrix part, struct buffers *buffers,
			struct columns *ret, struct error *err);

/* Gives a line of zero points for each group. The columns of `groups` count groups. */
int matrix_read_zeros(const struct matrix *matrix, struct submatrix groups, struct buffers *buffers, struct lines *ret,
		      struct error *err);
