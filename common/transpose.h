#pragma once

#include <stddef.h>
#include <string.h>

#include "common/vectorised.h"

/* Element `col` of row `row` of `out` becomes element `row * step` of row `col` of `in`. Elements have 1, 2 or 4 bytes,
 * and pitches count bytes. A step of 2 picks one of two interleaved matrices. */
void transpose(void *out, size_t out_pitch, const void *in, size_t in_pitch, size_t step, size_t rows, size_t cols,
	       size_t size);

/* Element `i * ways + way` of `out` becomes element `i` of row `way` of `in`, for rows of n elements. `ways` elements
 * together have 1, 2 or 4 bytes. */
void interleave(void *out, const void *in, size_t in_pitch, size_t ways, size_t n, size_t size);

/* This is interleave() for a caller with constant arguments. */
TEMPLATE void interleave_as(void *restrict out, const void *restrict in, size_t in_pitch, size_t ways, size_t n,
			    size_t size)
{
	for (size_t i = 0; i < n; i++) {
#pragma GCC unroll 4
		for (size_t way = 0; way < ways; way++)
			memcpy((char *)out + (i * ways + way) * size, (const char *)in + way * in_pitch + i * size,
			       size);
	}
}

/* Byte `i` of row `byte` of `out` becomes that byte of element `i` of `in`, which has n elements of 4 bytes. */
void split_words(void *out, size_t out_pitch, const void *in, size_t n);

/* Element `i` of `out` becomes element `i * step` of `in`. Elements have 1, 2 or 4 bytes. */
void pick_elements(void *out, const void *in, size_t step, size_t n, size_t size);
