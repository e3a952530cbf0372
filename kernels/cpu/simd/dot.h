/* The microkernel for a matrix that takes its input as bytes. A group's products are added up exactly, as integers, and
 * only then meet the two scales. */
#pragma once

#include "kernels/cpu/simd/tile.h"

#define DOT_TILE_ROWS 4
#define DOT_TURN_INPUTS 16

/* A family with DOT_REGISTERS supplies these. Each lane adds the products of its four bytes to a sum that starts as 0
 * and is of the family's own design. `small` promises weights of at most 16, and at most DOT_MAX_GROUP inputs. No input
 * is -128. */
static inline ivec dot_add(ivec sum, bvec weights, bvec inputs, bool small);
static inline ivec dot_total(ivec sum, bool small);

TEMPLATE int dot_vectors(int rows)
{
	return rows * PANEL_VECTORS <= DOT_REGISTERS ? PANEL_VECTORS : PANEL_VECTORS / 2;
}

TEMPLATE int dot_fetches_per_turn(bool small, int rows)
{
	return DIV_ROUND_UP(DOT_TURN_INPUTS * dot_vectors(rows) * LANES / (small ? 2 : 1) * 9 / 8, CACHE_LINE);
}

TEMPLATE void dot_turn(bool small, int rows, const bvec *lines, const char *const *in, size_t k, struct strip *chains)
{
	UNROLL
	for (size_t line = 0; line < DOT_TURN_INPUTS / 4; line++) {
		UNROLL
		for (int i = 0; i < rows; i++) {
			const bvec inputs = (bvec)((ivec){ 0 } + vec_load(int32_t, in[i] + k + 4 * line));

			UNROLL
			for (int v = 0; v < dot_vectors(rows); v++) {
				chains[i].v[v] = (vec)dot_add((ivec)chains[i].v[v], lines[line * PANEL_VECTORS + v],
							      inputs, small);
				KEEP_IN_REGISTER(chains[i].v[v]);
			}
		}
	}
}

TEMPLATE void dot_slice(bool small, int rows, struct chunk *chunk, int first, float *const *bytes, struct strip *sums)
{
	const bvec *lines = (const bvec *)chunk->lines + first;
	const vec(*scales)[PANEL_VECTORS] = chunk->scales;
	size_t scale = chunk->dot_scale - chunk->first / sizeof(float), block_end = chunk->block;
	uintptr_t ahead = chunk->ahead;
	const char *in[DOT_TILE_ROWS];

	UNROLL
	for (int i = 0; i < rows; i++)
		in[i] = (const char *)bytes[i] + chunk->first;
	for (size_t k = 0; k < chunk->length; scale++) {
		const size_t end = k + chunk->dot_group;
		struct strip chains[DOT_TILE_ROWS];

		UNROLL
		for (int i = 0; i < rows; i++)
			chains[i] = (struct strip){ 0 };
		do {
			fetch_ahead(&ahead, chunk->stride, dot_fetches_per_turn(small, rows));
			dot_turn(small, rows, lines + k, in, k, chains);
			k += DOT_TURN_INPUTS;
		} while (k < end);
		UNROLL
		for (int i = 0; i < rows; i++) {
			UNROLL
			for (int v = 0; v < dot_vectors(rows); v++) {
				const vec total = __builtin_convertvector(dot_total((ivec)chains[i].v[v], small), vec);

				sums[i].v[first + v] = vec_fma(total * ((const float *)in[i])[scale],
							       (*scales)[first + v], sums[i].v[first + v]);
			}
		}
		KEEP_IN_MEMORY();
		if (k == block_end) {
			block_end += chunk->block;
			scales++;
		}
	}
	chunk->ahead = ahead;
}

#define DEFINE_DOT_TILE(name, small, rows)                                                                             \
	static void name##_##rows(struct chunk *chunk, float *const *in, struct strip *sums)                           \
	{                                                                                                              \
		_Pragma("GCC unroll 1") for (int first = 0; first < PANEL_VECTORS; first += dot_vectors(rows))         \
			dot_slice(small, rows, chunk, first, in, sums);                                                \
	}

#define DEFINE_DOT_TILES(name, small)                                                                                  \
	DEFINE_DOT_TILE(name, small, 1)                                                                                \
	DEFINE_DOT_TILE(name, small, 2)                                                                                \
	DEFINE_DOT_TILE(name, small, 3)                                                                                \
	DEFINE_DOT_TILE(name, small, 4)                                                                                \
	static tile_fn *const name[DOT_TILE_ROWS] = { name##_1, name##_2, name##_3, name##_4 };

DEFINE_DOT_TILES(nibble_dot_tiles, true)
DEFINE_DOT_TILES(byte_dot_tiles, false)
