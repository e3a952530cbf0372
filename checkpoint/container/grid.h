/* A two-dimensional array within a tensor, which may be transposed, strided or one of many. */
#pragma once

#include "checkpoint/safetensors.h"
#include "kernels/matrices.h"

/* Element [row][col] is element first + row * row_step + col * col_step of the tensor. */
struct grid {
	const struct tensor *tensor;
	uint64_t first, row_step, col_step;
};

/* Stores the rows densely at `out`, in the tensor's own type. `rows` is at least 1. */
int grid_read(const struct grid *grid, uint32_t first_row, uint32_t rows, uint32_t cols, void *out, struct error *err);

/* Gives a line for each column of a part, in the tensor's own type. */
int grid_read_columns(const struct grid *grid, struct submatrix part, struct buffers *buffers, struct lines *ret,
		      struct error *err);

/* Gives a line for each byte of a part's rows. Elements have 1 or 4 bytes, or else the part is whole blocks of a GGUF
 * type. */
int grid_read_bytes(const struct grid *grid, struct submatrix part, struct buffers *buffers, struct lines *ret,
		    struct error *err);
