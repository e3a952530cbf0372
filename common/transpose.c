#include "common/transpose.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "common/util.h"

#define UNROLL _Pragma("GCC unroll 16")

/* Sixteen bytes fill a vector register of every target, with no extension needed. A tile is a square of elements with
 * one such vector for each row. */
typedef uint8_t bytes __attribute__((vector_size(16)));
typedef uint16_t halves __attribute__((vector_size(16)));
typedef uint32_t words __attribute__((vector_size(16)));

#define TILES_PER_LINE (64 / sizeof(bytes))

#ifdef __clang__
#define SHUFFLE(type, a, b, ...) (bytes) __builtin_shufflevector((type)(a), (type)(b), __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) (bytes) __builtin_shuffle((type)(a), (type)(b), (type){ __VA_ARGS__ })
#endif

TEMPLATE bytes zip(bytes a, bytes b, size_t size, bool upper)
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
			b[i] = zip(a[i / 2], a[i / 2 + side / 2], size, i % 2);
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

	/* Rows of `in` may all fall into one set of the cache, so each of its cache lines is used up at once. */
	for (size_t first = 0; first < tiled_rows; first += TILES_PER_LINE * height)
		for (size_t col = 0; col < tiled_cols; col += side)
			for (size_t row = first; row < MIN(first + TILES_PER_LINE * height, tiled_rows); row += height)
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

#if HAVE_X86_VARIANTS
/* AVX2 shuffles the halves of a register apart, so this is transpose_tile() for two tiles of bytes at once. */
typedef uint8_t two_tiles __attribute__((vector_size(2 * sizeof(bytes))));

TEMPLATE void transpose_two_tiles(char *out, size_t out_pitch, const char *in, size_t in_pitch)
{
	const two_tiles lower = { 0,  32, 1,  33, 2,  34, 3,  35, 4,  36, 5,  37, 6,  38, 7,  39,
				  16, 48, 17, 49, 18, 50, 19, 51, 20, 52, 21, 53, 22, 54, 23, 55 };
	const size_t side = sizeof(bytes);
	two_tiles a[sizeof(bytes)], b[sizeof(bytes)];

	UNROLL
	for (size_t i = 0; i < side; i++)
		memcpy(&a[i], in + i * in_pitch, sizeof a[i]);
	UNROLL
	for (size_t done = 1; done < side; done *= 2) {
		UNROLL
		for (size_t i = 0; i < side; i++)
			b[i] = __builtin_shuffle(a[i / 2], a[i / 2 + side / 2], i % 2 ? lower + 8 : lower);
		UNROLL
		for (size_t i = 0; i < side; i++)
			a[i] = b[i];
	}
	UNROLL
	for (size_t i = 0; i < side; i++) {
		memcpy(out + i * out_pitch, &a[i], side);
		memcpy(out + (side + i) * out_pitch, (char *)&a[i] + side, side);
	}
}

__attribute__((target("avx2"))) static void transpose_bytes_avx2(char *out, size_t out_pitch, const char *in,
								 size_t in_pitch, size_t rows, size_t cols)
{
	/* The last tiles overlap those before them. */
	for (size_t next_row = 0; next_row < rows; next_row += sizeof(two_tiles))
		for (size_t next_col = 0; next_col < cols; next_col += sizeof(bytes)) {
			const size_t row = MIN(next_row, rows - sizeof(two_tiles)),
				     col = MIN(next_col, cols - sizeof(bytes));

			transpose_two_tiles(out + row * out_pitch + col, out_pitch, in + col * in_pitch + row,
					    in_pitch);
		}
}
#endif

void transpose(void *out, size_t out_pitch, const void *in, size_t in_pitch, size_t step, size_t rows, size_t cols,
	       size_t size)
{
	if (rows == 0)
		return;
#if HAVE_X86_VARIANTS
	if (size == 1 && step == 1 && rows >= sizeof(two_tiles) && cols >= sizeof(bytes) &&
	    __builtin_cpu_supports("avx2")) {
		transpose_bytes_avx2(out, out_pitch, in, in_pitch, rows, cols);
		return;
	}
#endif
	if (size == 1)
		transpose_sized(out, out_pitch, in, in_pitch, step, rows, cols, 1);
	else if (size == 2)
		transpose_sized(out, out_pitch, in, in_pitch, step, rows, cols, 2);
	else
		transpose_sized(out, out_pitch, in, in_pitch, step, rows, cols, 4);
}

/* ---- Few rows or few columns, which are left to the vectoriser ---- */

VECTORISED void interleave(void *out, const void *in, size_t in_pitch, size_t ways, size_t n, size_t size)
{
	if (ways == 1)
		memcpy(out, in, n * size);
	else if (ways == 4)
		interleave_as(out, in, in_pitch, 4, n, 1);
	else if (size == 1)
		interleave_as(out, in, in_pitch, 2, n, 1);
	else
		interleave_as(out, in, in_pitch, 2, n, 2);
}

TEMPLATE void split_into(char *restrict a, char *restrict b, char *restrict c, char *restrict d, const char *in,
			 size_t n)
{
	for (size_t i = 0; i < n; i++) {
		a[i] = in[4 * i];
		b[i] = in[4 * i + 1];
		c[i] = in[4 * i + 2];
		d[i] = in[4 * i + 3];
	}
}

VECTORISED void split_words(void *out, size_t out_pitch, const void *in, size_t n)
{
	char *rows = out;

	split_into(rows, rows + out_pitch, rows + 2 * out_pitch, rows + 3 * out_pitch, in, n);
}

TEMPLATE void pick_as(char *restrict out, const char *restrict in, size_t step, size_t n, size_t size)
{
	for (size_t i = 0; i < n; i++)
		memcpy(out + i * size, in + i * step * size, size);
}

VECTORISED void pick_elements(void *out, const void *in, size_t step, size_t n, size_t size)
{
	if (step != 2)
		pick_as(out, in, step, n, size);
	else if (size == 1)
		pick_as(out, in, 2, n, 1);
	else if (size == 2)
		pick_as(out, in, 2, n, 2);
	else
		pick_as(out, in, 2, n, 4);
}
