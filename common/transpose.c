#include "common/transpose.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define TEMPLATE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

/* Sixteen bytes fill a vector register of every target, with no extension needed. A tile is a square of elements with
 * one such vector for each row. */
typedef uint8_t bytes __attribute__((vector_size(16)));
typedef uint16_t halves __attribute__((vector_size(16)));
typedef uint32_t words __attribute__((vector_size(16)));

#ifdef __clang__
#define SHUFFLE(type, a, b, ...) (bytes) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) (bytes) __builtin_shuffle((type)(a), (type)(b), (type){ __VA_ARGS__ })
#endif

TEMPLATE bytes interleave(bytes a, bytes b, size_t size, bool upper)
{
	if (size == 1)
		return upper ? SHUFFLE(bytes, a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31)
			     : SHUFFLE(bytes, a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
	if (size == 2)
		return upper ? SHUFFLE(halves, a, b, 4, 12, 5, 13, 6, 14, 7, 15)
			     : SHUFFLE(halves, a, b, 0, 8, 1, 9, 2, 10, 3, 11);
	return upper ? SHUFFLE(words, a, b, 2, 6, 3, 7) : SHUFFLE(words, a, b, 0, 4, 1, 5);
}

/* A perfect shuffle rotates the index of the tile's elements by one bit. After log2(side) shuffles, the row and the
 * column have changed places. */
TEMPLATE void transpose_tile(char *out, size_t out_pitch, const char *in, size_t in_pitch, size_t step, size_t size)
{
	const size_t side = sizeof(bytes) / size, height = step == 1 ? side : side / 2;
	bytes a[sizeof(bytes)], b[sizeof(bytes)];

	UNROLL
	for (size_t i = 0; i < side; i++)
		memcpy(&a[i], in + i * in_pitch, sizeof a[i]);
	UNROLL
	for (size_t done = 1; done < side; done *= 2) {
		UNROLL
		for (size_t i = 0; i < side; i++)
			b[i] = interleave(a[i / 2], a[i / 2 + side / 2], size, i % 2);
		UNROLL
		for (size_t i = 0; i < side; i++)
			a[i] = b[i];
	}
	UNROLL
	for (size_t i = 0; i < height; i++)
		memcpy(out + i * out_pitch, &a[step == 1 ? i : 2 * i], sizeof a[i]);
}

TEMPLATE void transpose_as(char *out, size_t out_pitch, const char *in, size_t in_pitch, size_t step, size_t rows,
			   size_t cols, size_t size)
{
	const size_t side = sizeof(bytes) / size, height = step == 1 ? side : side / 2, tiled_cols = cols / side * side;
	/* With a step of 2 a tile loads one element past its last, so it must not hold the last row. */
	const size_t tiled_rows = step > 2 ? 0 : (rows - (step - 1)) / height * height;

	for (size_t row = 0; row < tiled_rows; row += height)
		for (size_t col = 0; col < tiled_cols; col += side)
			transpose_tile(out + row * out_pitch + col * size, out_pitch,
				       in + col * in_pitch + row * step * size, in_pitch, step, size);
	for (size_t row = tiled_cols < cols ? 0 : tiled_rows; row < rows; row++)
		for (size_t col = row < tiled_rows ? tiled_cols : 0; col < cols; col++)
			memcpy(out + row * out_pitch + col * size, in + col * in_pitch + row * step * size, size);
}

TEMPLATE void transpose_sized(void *out, size_t out_pitch, const void *in, size_t in_pitch, size_t step, size_t rows,
			      size_t cols, size_t size)
{
	if (step == 1)
		transpose_as(out, out_pitch, in, in_pitch, 1, rows, cols, size);
	else if (step == 2)
		transpose_as(out, out_pitch, in, in_pitch, 2, rows, cols, size);
	else
		transpose_as(out, out_pitch, in, in_pitch, step, rows, cols, size);
}

void transpose(void *out, size_t out_pitch, const void *in, size_t in_pitch, size_t step, size_t rows, size_t cols,
	       size_t size)
{
	if (rows == 0)
		return;
	if (size == 1)
		transpose_sized(out, out_pitch, in, in_pitch, step, rows, cols, 1);
	else if (size == 2)
		transpose_sized(out, out_pitch, in, in_pitch, step, rows, cols, 2);
	else
		transpose_sized(out, out_pitch, in, in_pitch, step, rows, cols, 4);
}
