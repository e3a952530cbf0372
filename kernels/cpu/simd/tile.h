/* The microkernel: a few rows times a few vectors of outputs, along one chunk. Each output is a chain of multiply-adds
 * in one order, whatever the tile's shape: the second input of each pair, and then the first, which is the order of the
 * BF16 dot product. */
#pragma once

#include "kernels/cpu/simd/expand.h"
#include "kernels/cpu/simd/panel.h"

#define TILE_ROWS 6
#define TURN_INPUTS 4 /* in one turn of the loop */

/* A chunk that is ready to be multiplied. */
struct chunk {
	const char *lines;
	const vec (*scales)[PANEL_VECTORS];
	size_t first, length; /* These count inputs. */
	size_t block;	      /* So many inputs share each set of scales. */

	/* Every turn of every tile fetches a little of what comes later, so that memory works while the tiles do. */
	uintptr_t ahead;
	size_t stride;
};

/* What is constant in one instance. */
struct tile {
	enum form form;
	int width; /* of the panel, in vectors */
	int rows;
};

/* A short tile takes the whole panel, since it needs that many chains to hide their latency. */
TEMPLATE int tile_vectors(int width, int rows)
{
	return rows * width <= SUM_REGISTERS ? width : width / 2;
}

/* A tall tile of F32 is nearly always one of many, on weights that were smaller. */
TEMPLATE int fetches_per_turn(struct tile tile)
{
	const int bytes = tile.form == FORM_F32 && tile.rows > TILE_ROWS / 2 ? 1 : (int)form_size(tile.form);

	return DIV_ROUND_UP(TURN_INPUTS * tile_vectors(tile.width, tile.rows) * LANES * bytes, CACHE_LINE);
}

TEMPLATE void fetch_ahead(uintptr_t *ahead, size_t stride, int count)
{
	UNROLL
	for (int i = 0; i < count; i++, *ahead += stride)
		__builtin_prefetch((const void *)*ahead);
}

/* Adds the product for input `k`, which is number `input` of its turn. With pairs, the odd one adds both. */
TEMPLATE vec accumulate(struct tile tile, vec sum, const char *lines, size_t input, int v, const float *in, size_t k)
{
#ifdef BF16_DOT
	if (tile.form == FORM_PAIRS) {
		if (input % 2)
			__asm__ volatile(BF16_DOT " %2, %1, %0"
					 : "+v"(sum)
					 : "v"(load_weights(FORM_F32, tile.width, lines, input / 2, v)),
					   "v"(vec_splat(vec_load(float, (const uint16_t *)in + k - 1))));
		return sum;
	}
#endif
	return vec_accumulate(sum, load_weights(tile.form, tile.width, lines, input, v), vec_splat(in[k]));
}

/* Whichever of the weights and the inputs are fewer stay in registers, and the others pass through one. */
TEMPLATE void multiply_input(struct tile tile, const char *lines, size_t input, const float *const *in, size_t k,
			     struct strip *chains)
{
	const int vectors = tile_vectors(tile.width, tile.rows);
	const bool by_vector = tile.rows < vectors;
	const int outers = MAX(tile.rows, vectors), inners = MIN(tile.rows, vectors);

	UNROLL
	for (int outer = 0; outer < outers; outer++) {
		UNROLL
		for (int inner = 0; inner < inners; inner++) {
			const int i = by_vector ? inner : outer, v = by_vector ? outer : inner;

			chains[i].v[v] = accumulate(tile, chains[i].v[v], lines, input, v, in[i], k);
		}
	}
}

/* For the vectors from number `first` on. */
TEMPLATE void multiply_slice(struct tile tile, struct chunk *chunk, int first, float *const *rows, struct strip *sums)
{
	const size_t line_size = form_size(tile.form) * tile.width * LANES, stride = chunk->stride;
	const char *lines = chunk->lines + first * (tile.form == FORM_BF16 || tile.form == FORM_PAIRS
							    ? sizeof(vec)
							    : form_size(tile.form) * LANES);
	const vec(*scales)[PANEL_VECTORS] = chunk->scales;
	uintptr_t ahead = chunk->ahead;
	const float *in[TILE_ROWS];

	UNROLL
	for (int i = 0; i < tile.rows; i++)
		in[i] = rows[i] + chunk->first / (tile.form == FORM_PAIRS ? 2 : 1);
	for (size_t k = 0; k < chunk->length; scales++) {
		const size_t end = MIN(k + chunk->block, chunk->length);
		struct strip chains[TILE_ROWS];

		UNROLL
		for (int i = 0; i < tile.rows; i++)
			chains[i] = (struct strip){ 0 };
		do {
			fetch_ahead(&ahead, stride, fetches_per_turn(tile));
			UNROLL
			for (size_t input = 0; input < TURN_INPUTS; input++)
				multiply_input(tile, lines, input ^ 1, in, k + (input ^ 1), chains);
			lines += TURN_INPUTS * line_size;
			k += TURN_INPUTS;
		} while (__builtin_expect_with_probability(k < end, true, 0.99));
		UNROLL
		for (int i = 0; i < tile.rows; i++) {
			UNROLL
			for (int v = 0; v < tile_vectors(tile.width, tile.rows); v++)
				sums[i].v[first + v] =
					vec_fma(chains[i].v[v], (*scales)[first + v], sums[i].v[first + v]);
		}
		KEEP_IN_MEMORY();
	}
	chunk->ahead = ahead;
}

typedef void tile_fn(struct chunk *chunk, float *const *rows, struct strip *sums);

#define DEFINE_TILE(name, form, width, rows)                                                                           \
	static void name##_##rows(struct chunk *chunk, float *const *in, struct strip *sums)                           \
	{                                                                                                              \
		_Pragma("GCC unroll 1") for (int first = 0; first < (width); first += tile_vectors(width, rows))       \
			multiply_slice((struct tile){ form, width, rows }, chunk, first, in, sums);                    \
	}

#define DEFINE_TILES(name, form, width)                                                                                \
	DEFINE_TILE(name, form, width, 1)                                                                              \
	DEFINE_TILE(name, form, width, 2)                                                                              \
	DEFINE_TILE(name, form, width, 3)                                                                              \
	DEFINE_TILE(name, form, width, 4)                                                                              \
	DEFINE_TILE(name, form, width, 5)                                                                              \
	DEFINE_TILE(name, form, width, 6)                                                                              \
	static tile_fn *const name[TILE_ROWS] = { name##_1, name##_2, name##_3, name##_4, name##_5, name##_6 };

DEFINE_TILES(f32_tiles, FORM_F32, PANEL_VECTORS)
DEFINE_TILES(f16_tiles, FORM_F16, PANEL_VECTORS)
DEFINE_TILES(bf16_tiles, FORM_BF16, PANEL_VECTORS)
DEFINE_TILES(i8_tiles, FORM_I8, PANEL_VECTORS)
DEFINE_TILES(narrow_tiles, FORM_F32, 1)
#ifdef BF16_DOT
DEFINE_TILES(pair_tiles, FORM_PAIRS, PANEL_VECTORS)
#else
#define pair_tiles NULL
#endif

static tile_fn *const *const tiles_for[] = { f32_tiles, f16_tiles, bf16_tiles, i8_tiles, pair_tiles };
