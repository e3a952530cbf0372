/* The GEMM for inputs in F32. It takes a panel a chunk at a time, expands that as far as the number of rows makes
 * worthwhile, and has tiles of rows multiply it. */
#pragma once

#include "kernels/cpu/simd/tile.h"

/* Rows that are larger than this together would not stay in the L2 cache from one panel to the next. Then a band of
 * panels takes its turn at each chunk of them. */
#define CACHED_ROW_BYTES (128 << 10)
#define BAND_PANELS 8

/* What stays the same throughout one GEMM. */
struct method {
	const struct gemm *gemm;
	enum form form; /* of a chunk after expand_codes() */
	bool widens;

	/* Tiles are of nearly equal height, because a short one loads as many weights as a tall one. */
	tile_fn *const *tiles;
	uint32_t n_tiles, height, n_taller;
	size_t stride, lead;
};

/* By one tile, in 16 inputs. */
static uint32_t count_fetches(const struct method *method, int rows)
{
	const struct packed *weights = method->gemm->weights;
	const struct tile tile = { method->widens ? FORM_F32 : method->form, (int)weights->panel_width / LANES, rows };

	return fetches_per_turn(tile) * tile.width / tile_vectors(tile.width, rows) * 16 / TURN_INPUTS;
}

static struct method choose_method(const struct gemm *gemm)
{
	const struct packed *weights = gemm->weights;
	const bool narrow = weights->panel_width < PANEL_WIDTH;
	struct method method = { gemm, gemm->in_bf16 ? FORM_PAIRS : form_of(weights) };

	method.widens = method.form != FORM_F32 && !gemm->in_bf16 && (narrow || gemm->rows >= WIDEN_ROWS);
	method.tiles = narrow ? narrow_tiles : tiles_for[method.widens ? FORM_F32 : method.form];
	method.n_tiles = DIV_ROUND_UP(gemm->rows, TILE_ROWS);
	method.height = gemm->rows / method.n_tiles;
	method.n_taller = gemm->rows % method.n_tiles;

	/* For a row or two of floats the hardware prefetchers nearly keep up, and a long lead gets in their way. */
	method.lead = weights->coding == CODING_FLOAT && gemm->rows <= 2 && !narrow ? STREAM_LEAD_BYTES : LEAD_BYTES;

	/* The first tile reads all of a chunk, so the tiles together must have fetched all of the next. */
	if (method.n_tiles > 1)
		method.lead = MAX(method.lead, packed_lines_size(weights, CHUNK_INPUTS));

	const size_t fetches = (method.n_tiles - method.n_taller) * count_fetches(&method, (int)method.height) +
			       method.n_taller * count_fetches(&method, (int)method.height + 1);
	method.stride = MIN(DIV_ROUND_UP(weights->block_size * 16, fetches * weights->block), CACHE_LINE);
	return method;
}

/* ---- Chunks ---- */

static void multiply_chunk(const struct method *method, struct workbench *bench, struct run run, struct chunk *chunk,
			   float *const *in, struct strip *sums)
{
	const struct packed *weights = method->gemm->weights;

	chunk->lines = run.lines;
	if (weights->coding != CODING_FLOAT) {
		expand_codes(bench, weights, run, chunk->length);
		chunk->lines = method->form == FORM_F32 ? (const char *)bench->floats : (const char *)bench->bytes;
	}
	if (method->widens) {
		widen(method->form, weights->panel_width < PANEL_WIDTH, *bench->floats, chunk->lines, chunk->length);
		chunk->lines = (const char *)bench->floats;
	}
	for (uint32_t tile = 0; tile < method->n_tiles; tile++) {
		const uint32_t height = method->height + (tile < method->n_taller);

		method->tiles[height - 1](chunk, in, sums);
		in += height;
		sums += height;
	}
}

/* ---- Panels ---- */

/* The last inputs do not fill their turn, so the chunk's are copied next to zeros. */
static float *const *pad_rows(struct workbench *bench, const struct gemm *gemm, struct chunk *chunk)
{
	const size_t length = chunk->length;

	chunk->length = ROUND_UP(length, TURN_INPUTS);
	if (gemm->in_bf16) /* Such rows end in zeros already. */
		return gemm->in;
	for (uint32_t i = 0; i < gemm->rows; i++) {
		bench->rows[i] = memcpy(bench->padded[i], gemm->in[i] + chunk->first, length * sizeof(float));
		memset(bench->padded[i] + length, 0, -length % TURN_INPUTS * sizeof(float));
	}
	chunk->first = 0;
	return bench->rows;
}

/* The panels follow each other in memory. `sums` has the rows of one after those of another. */
static void multiply_band(const struct method *method, struct workbench *bench, const char *band, uint32_t panels,
			  struct strip *sums)
{
	const struct packed *weights = method->gemm->weights;

	for (uint32_t first = 0; first < weights->inputs; first += CHUNK_INPUTS) {
		const uint32_t length = MIN(CHUNK_INPUTS, weights->inputs - first);
		struct chunk chunk = {
			.scales = bench->scales, first, length, chunk_block(weights), .stride = method->stride
		};
		float *const *in = length % TURN_INPUTS ? pad_rows(bench, method->gemm, &chunk) : method->gemm->in;

		for (uint32_t i = 0; i < panels; i++) {
			const char *panel = band + i * weights->panel_size;
			const struct run run = run_at(weights, panel, first);

			if (panels == 1)
				chunk.ahead = (uintptr_t)run.lines + method->lead;
			else if (i + 1 < panels)
				chunk.ahead = (uintptr_t)run.lines + weights->panel_size - weights->head.size;
			else if (first + length < weights->inputs)
				chunk.ahead =
					(uintptr_t)run_at(weights, band, first + length).lines - weights->head.size;
			else
				chunk.ahead = (uintptr_t)panel + weights->panel_size;
			multiply_chunk(method, bench, run, &chunk, in, sums + i * method->gemm->rows);
		}
	}
}

static void run_tiled_gemm(const struct gemm *gemm)
{
	const struct packed *weights = gemm->weights;
	const struct method method = choose_method(gemm);
	const size_t row_bytes = (size_t)gemm->rows * weights->inputs * (gemm->in_bf16 ? 2 : 4);
	const uint32_t width = weights->panel_width, band = row_bytes > CACHED_ROW_BYTES ? BAND_PANELS : 1;
	struct strip sums[BAND_PANELS * GEMM_MAX_ROWS];
	struct workbench bench;

	for (int v = 0; v < PANEL_VECTORS; v++)
		bench.scales[0][v] = vec_splat(1); /* This stays unless expand_codes() has scales to leave. */
	for (uint32_t first = gemm->first; first < gemm->end;) {
		const uint32_t left = MIN(gemm->end - first, weights->share - first % weights->share);
		const uint32_t panels = MIN(DIV_ROUND_UP(left, width), band);

		memset(sums, 0, sizeof *sums * panels * gemm->rows);
		multiply_band(&method, &bench, packed_panel(weights, first), panels, sums);
		for (uint32_t i = 0; i < panels; i++, first += width)
			store_panel(gemm, first, sums + i * gemm->rows);
	}
}
