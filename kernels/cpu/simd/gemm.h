/* The one GEMM, for every layout. It takes a panel a chunk at a time, expands that as far as the number of rows makes
 * worthwhile, and has tiles of rows multiply it. */
#pragma once

#include "kernels/cpu/simd/tile.h"
#if DOT_REGISTERS
#include "kernels/cpu/simd/dot.h"
#endif

/* Rows that are larger than this together would not stay in the L2 cache from one panel to the next. Then a band of
 * panels takes its turn at each chunk of them. */
#define CACHED_ROW_BYTES (128 << 10)
#define BAND_PANELS 8

/* How far ahead weights are fetched. Hardware prefetchers do not run far enough ahead of a loop that computes much for
 * each cache line, or that expands a whole chunk at once. For a row or two of floats they nearly do, and there a
 * family's STREAM_LEAD_BYTES may be less, so as not to get in their way. */
#define LEAD_BYTES 8192

/* What stays the same throughout one GEMM. */
struct method {
	const struct gemm *gemm;
	enum form form; /* of a chunk after expand_codes() */
	bool widens;

	/* Tiles are of nearly equal height, because a short one loads as many weights as a tall one. */
	tile_fn *const *tiles;
	uint32_t n_tiles, height, n_taller;
	uint32_t blocks; /* that a chunk takes from */
	size_t stride, lead;
};

/* By one tile, in 16 inputs. */
static uint32_t count_fetches(const struct method *method, int rows)
{
	const struct packed *weights = method->gemm->weights;
	const struct tile tile = { method->widens ? FORM_F32 : method->form, (int)weights->panel_width / LANES, rows };

#if DOT_REGISTERS
	if (weights->dot_group)
		return dot_fetches_per_turn(weights->layout != PACKED_UINT8, rows) * tile.width / dot_vectors(rows);
#endif
	return fetches_per_turn(tile) * tile.width / tile_vectors(tile.width, rows) * 16 / TURN_INPUTS;
}

static struct method choose_method(const struct gemm *gemm)
{
	const struct packed *weights = gemm->weights;
	const bool narrow = weights->panel_width < PANEL_WIDTH;
	struct method method = { gemm, form_of(weights) };
	uint32_t tallest = TILE_ROWS;

	method.widens = method.form != FORM_F32 && !weights->dot_group && (narrow || gemm->rows >= WIDEN_ROWS);
	method.tiles = narrow ? narrow_tiles : tiles_for[method.widens ? FORM_F32 : method.form];
#if DOT_REGISTERS
	if (weights->dot_group) {
		method.tiles = weights->layout == PACKED_UINT8 ? byte_dot_tiles : nibble_dot_tiles;
		tallest = DOT_TILE_ROWS;
	}
#endif
	method.n_tiles = DIV_ROUND_UP(gemm->rows, tallest);
	method.height = gemm->rows / method.n_tiles;
	method.n_taller = gemm->rows % method.n_tiles;
	method.lead = layout_is_float(weights->layout) && gemm->rows <= 2 && !narrow ? STREAM_LEAD_BYTES : LEAD_BYTES;
	method.blocks = MAX(CHUNK_INPUTS / weights->group, 1);

	const size_t fetches = (method.n_tiles - method.n_taller) * count_fetches(&method, (int)method.height) +
			       method.n_taller * count_fetches(&method, (int)method.height + 1);
	method.stride = MIN(DIV_ROUND_UP(weights->block_size * 16, fetches * weights->group), CACHE_LINE);
	return method;
}

/* ---- Chunks ---- */

static struct extent first_extent(const struct method *method)
{
	const struct packed *weights = method->gemm->weights;
	const uint32_t block = MIN(weights->group, CHUNK_INPUTS);

	return (struct extent){ 0, MIN(method->blocks * block, weights->inputs), block, .lines = weights->head_size };
}

/* Its length is 0 after the last. */
static struct extent next_extent(const struct method *method, struct extent extent)
{
	const struct packed *weights = method->gemm->weights;

	extent.first += extent.length;
	extent.within += extent.block;
	if (extent.within == weights->group) {
		extent.within = 0;
		extent.head += method->blocks * weights->block_size;
	}
	extent.lines = extent.head + weights->head_size + packed_lines_size(weights, extent.within);
	extent.block = MIN(weights->group - extent.within, CHUNK_INPUTS);
	extent.length = MIN(method->blocks * extent.block, weights->inputs - extent.first);
	return extent;
}

static void multiply_chunk(const struct method *method, struct workbench *bench, const char *panel,
			   const struct extent *extent, struct chunk *chunk, float *const *in, struct strip *sums)
{
	const struct packed *weights = method->gemm->weights;

	chunk->lines = panel + extent->lines;
	if (!layout_is_float(weights->layout)) {
		expand_codes(bench, weights, panel, extent);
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

static void store_panel(const struct gemm *gemm, size_t first, const struct strip *sums)
{
	const struct packed *weights = gemm->weights;
	const float *bias = packed_array(weights, weights->bias);
	const size_t vectors = DIV_ROUND_UP(MIN(weights->panel_width, gemm->end - first), LANES);

	for (uint32_t i = 0; i < gemm->rows; i++) {
		const float *base = gemm->accumulate ? gemm->out[i] : bias;
		vec *out = (vec *)(gemm->out[i] + first);

		for (size_t v = 0; v < vectors; v++) {
			vec product = sums[i].v[v] * weights->factor;

			if (base)
				product += ((const vec *)(base + first))[v];
			out[v] = product;
		}
	}
}

/* The last inputs do not fill their turn, so the chunk's are copied next to zeros. */
static float *const *pad_rows(struct workbench *bench, const struct gemm *gemm, struct chunk *chunk)
{
	for (uint32_t i = 0; i < gemm->rows; i++) {
		bench->rows[i] = memcpy(bench->padded[i], gemm->in[i] + chunk->first, chunk->length * sizeof(float));
		memset(bench->padded[i] + chunk->length, 0, -chunk->length % TURN_INPUTS * sizeof(float));
	}
	chunk->first = 0;
	chunk->length = ROUND_UP(chunk->length, TURN_INPUTS);
	return bench->rows;
}

/* The panels follow each other in memory. `sums` has the rows of one after those of another. */
static void multiply_band(const struct method *method, struct workbench *bench, const char *band, uint32_t panels,
			  struct strip *sums)
{
	const struct packed *weights = method->gemm->weights;

	for (struct extent extent = first_extent(method), next; extent.length; extent = next) {
		struct chunk chunk = { .scales = bench->scales,
				       extent.first,
				       extent.length,
				       extent.block,
				       weights->dot_group,
				       .stride = method->stride };
		float *const *in = method->gemm->in;

		next = next_extent(method, extent);
		if (weights->dot_group)
			chunk.dot_scale = byte_row_first_scale(weights->inputs) +
					  (extent.first >> __builtin_ctz(weights->dot_group));
		else if (extent.length % TURN_INPUTS)
			in = pad_rows(bench, method->gemm, &chunk);

		for (uint32_t i = 0; i < panels; i++) {
			const char *panel = band + i * weights->panel_size;

			if (panels == 1)
				chunk.ahead = (uintptr_t)panel + extent.lines + method->lead;
			else if (i + 1 < panels)
				chunk.ahead =
					(uintptr_t)panel + weights->panel_size + extent.lines - weights->head_size;
			else
				chunk.ahead = next.length ? (uintptr_t)band + next.lines - weights->head_size
							  : (uintptr_t)panel + weights->panel_size;
			multiply_chunk(method, bench, panel, &extent, &chunk, in, sums + i * method->gemm->rows);
		}
	}
}

static void run_gemm(const struct gemm *gemm)
{
	const struct packed *weights = gemm->weights;
	const struct method method = choose_method(gemm);
	const size_t row_bytes = (size_t)gemm->rows * weights->inputs * (weights->dot_group ? 1 : sizeof(float));
	const uint32_t width = weights->panel_width, band = row_bytes > CACHED_ROW_BYTES ? BAND_PANELS : 1;
	struct strip sums[BAND_PANELS * GEMM_MAX_ROWS];
	struct workbench bench;

	for (int v = 0; v < PANEL_VECTORS; v++)
		bench.scales[0][v] = vec_splat(1); /* for floats */
	for (uint32_t first = gemm->first; first < gemm->end;) {
		const uint32_t left = MIN(gemm->end - first, weights->share - first % weights->share);
		const uint32_t panels = MIN(DIV_ROUND_UP(left, width), band);

		memset(sums, 0, sizeof *sums * panels * gemm->rows);
		multiply_band(&method, &bench, packed_panel(weights, first), panels, sums);
		for (uint32_t i = 0; i < panels; i++, first += width)
			store_panel(gemm, first, sums + i * gemm->rows);
	}
}
