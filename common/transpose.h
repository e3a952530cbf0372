#pragma once

#include <stddef.h>

/* Element `col` of row `row` of `out` becomes element `row * step` of row `col` of `in`. Elements have 1, 2 or 4 bytes,
 * and pitches count bytes. A step of 2 picks one of two interleaved matrices. */
void transpose(void *out, size_t out_pitch, const void *in, size_t in_pitch, size_t step, size_t rows, size_t cols,
	       size_t size);
