/* Writes part of a matrix into its panels, whose memory starts as zeros. The part's first row starts a panel. A
 * matrix that was left out takes nothing. */
#pragma once

#include "kernels/cpu/packed.h"

#define MAX_PANEL_WIDTH 64

/* Takes whole rows of floats, as matrices.read() gives them. */
void panels_put_rows(const struct packed *packed, uint32_t first_row, uint32_t n_rows, const void *rows);

/* The part starts on a run of inputs, and ends on one or with the row. Give the parts of a row from left to right. */
void panels_put_columns(const struct packed *packed, const struct quantization *q, struct submatrix part,
			const struct columns *columns);
