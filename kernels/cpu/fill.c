/* Shares out the reading of stacks among the threads. A task is some bands of rows, and a band is read in pieces. */
#include <stdatomic.h>
#include <stdlib.h>

#include "kernels/cpu/pack.h"
#include "kernels/cpu/panels.h"

/* A piece stays in the L2 cache on its way from the file to the panels. */
#define PIECE_SIZE ((size_t)128 << 10)

/* This is for a source that may have to gather whole rows from short runs. */
#define LARGE_PIECE_SIZE ((size_t)1 << 20)

/* All threads' pieces together stay small beside the weights. */
#define PIECES_SHARE 64

/* Two threads that first touch a huge page at once both clear it, so a task covers many pages. */
#define TASK_SIZE ((size_t)24 << 20)
#define MIN_TASKS_PER_THREAD 4

/* A whole number of any family's panels. */
#define BAND_UNIT 64

/* The stacks take turns piece by piece. So where gate and up alternate in one tensor, the second finds it in the cache.
 */
struct filling {
	const struct recipe *recipes, *end; /* These have one shape. */
	const struct memory *image;
	struct buffers *buffers; /* Each thread has its own. */
	uint32_t band_rows, piece_cols;
	uint32_t bands_per_matrix, n_bands, bands_per_task, n_tasks;
	atomic_int result;
	struct error *err; /* The first task to fail writes it. */
};

static const struct packed *packed_of(const struct filling *filling, const struct recipe *recipe, uint32_t index)
{
	return (const struct packed *)image_at(filling->image, *recipe->packed) + index;
}

/* ---- Planning ---- */

static bool are_alike(const struct recipe *a, const struct recipe *b)
{
	return a->count == b->count && a->source->rows == b->source->rows && a->source->cols == b->source->cols &&
	       a->source->transposed == b->source->transposed;
}

/* What the matrices of a filling need between them. */
struct needs {
	size_t row_size;
	bool large_pieces;
};

/* A few reordered columns draw on all of the stored ones, so such a matrix is read in whole rows. */
static struct needs find_needs(const struct filling *filling)
{
	struct needs needs = { .row_size = 1 };

	for (const struct recipe *recipe = filling->recipes; recipe < filling->end; recipe++) {
		const struct matrices *source = recipe->source;

		needs.large_pieces |= !source->read_columns;
		for (uint32_t i = 0; i < recipe->count; i++) {
			needs.row_size =
				MAX(needs.row_size, packed_row_size(packed_of(filling, recipe, i), source->cols));
			needs.large_pieces |= source->transposed && matrix_quantization(source, i)->input_order;
		}
	}
	return needs;
}

/* Returns how many items fit in `size` bytes, as a multiple of `unit` that is not 0, or all of them. */
static uint32_t items_in(size_t size, size_t item_size, uint32_t unit, uint32_t all)
{
	return MIN(MAX(size / item_size / unit, 1) * unit, all);
}

/* A piece follows the source's own order: it is a few whole rows, or a few columns of many rows. */
static void plan(struct filling *filling, uint32_t threads)
{
	const struct matrices *source = filling->recipes->source;
	const uint32_t rows = source->rows, cols = source->cols, count = filling->recipes->count;
	const struct needs needs = find_needs(filling);
	const size_t task_size = MIN(TASK_SIZE, needs.row_size * rows * count / threads / MIN_TASKS_PER_THREAD);
	const size_t piece_size =
		MIN(needs.large_pieces ? LARGE_PIECE_SIZE : PIECE_SIZE, filling->image->size / PIECES_SHARE / threads);
	const bool by_columns = source->transposed && !needs.large_pieces;

	filling->band_rows =
		items_in(by_columns ? task_size : MIN(piece_size, task_size), needs.row_size, BAND_UNIT, rows);

	const size_t band_size = filling->band_rows * needs.row_size;

	filling->piece_cols = by_columns ? items_in(piece_size, DIV_ROUND_UP(band_size, cols), RUN_INPUTS, cols) : cols;
	filling->bands_per_matrix = DIV_ROUND_UP(rows, filling->band_rows);
	filling->n_bands = count * filling->bands_per_matrix;
	filling->bands_per_task = MAX(task_size / band_size, 1);
	filling->n_tasks = DIV_ROUND_UP(filling->n_bands, filling->bands_per_task);
}

/* ---- Filling ---- */

static int fill_piece(const struct packed *packed, const struct matrices *source, uint32_t index,
		      struct submatrix piece, struct buffers *buffers, struct error *err)
{
	struct columns columns;
	int r;

	buffers_rewind(buffers, 0);
	if (packed->coding != CODING_FLOAT || source->transposed) {
		r = matrices_read_columns(source, index, piece, buffers, &columns, err);
		if (r == 0)
			panels_put_columns(packed, matrix_quantization(source, index), piece, &columns);
		return r;
	}

	void *rows = buffers_take(buffers, dtype_size(source->dtype) * piece.n_rows * source->cols);

	r = rows ? source->read(source, index, piece.first_row, piece.n_rows, rows, err) : error_no_memory(err);
	if (r == 0)
		panels_put_rows(packed, piece.first_row, piece.n_rows, rows);
	return r;
}

static int fill_band(const struct filling *filling, uint32_t band, struct buffers *buffers, struct error *err)
{
	const uint32_t rows = filling->recipes->source->rows, cols = filling->recipes->source->cols;
	const uint32_t index = band / filling->bands_per_matrix;
	const uint32_t row = band % filling->bands_per_matrix * filling->band_rows;
	int r = 0;

	for (uint32_t col = 0; r == 0 && col < cols; col += filling->piece_cols) {
		const struct submatrix piece = { row, MIN(filling->band_rows, rows - row), col,
						 MIN(filling->piece_cols, cols - col) };

		for (const struct recipe *recipe = filling->recipes; r == 0 && recipe < filling->end; recipe++)
			r = fill_piece(packed_of(filling, recipe, index), recipe->source, index, piece, buffers, err);
	}
	return r;
}

/* Announces the matrices that start among some bands, so that a disk works while they are packed. */
static void read_ahead(const struct filling *filling, uint32_t first, uint32_t end)
{
	const uint32_t bands = filling->bands_per_matrix;

	for (uint32_t index = DIV_ROUND_UP(first, bands); index * bands < end; index++)
		for (const struct recipe *recipe = filling->recipes; recipe < filling->end; recipe++)
			if (recipe->source->will_read)
				recipe->source->will_read(recipe->source, index);
}

static void fill_task(const struct member *member, uint32_t task)
{
	struct filling *filling = member->context;
	const uint32_t first = task * filling->bands_per_task;
	const uint32_t end = MIN(first + filling->bands_per_task, filling->n_bands);
	struct error err = { 0 };
	int none = 0, r = 0;

	if (filling->result == 0)
		read_ahead(filling, first, end);
	for (uint32_t band = first; band < end && r == 0 && filling->result == 0; band++)
		r = fill_band(filling, band, &filling->buffers[member->index], &err);
	if (r < 0 && atomic_compare_exchange_strong(&filling->result, &none, r) && filling->err)
		*filling->err = err;
}

static void fill_tasks(struct member *member)
{
	const struct filling *filling = member->context;

	team_stage(member, filling->n_tasks, fill_task);
}

int pack_fill(const struct recipe *recipes, size_t n, const struct memory *image, struct team *team, struct error *err)
{
	const uint32_t threads = team_size(team);
	struct buffers *buffers = calloc(threads, sizeof *buffers);
	int r = 0;

	if (!buffers)
		return error_no_memory(err);
	for (const struct recipe *next = recipes; r == 0 && next < recipes + n;) {
		struct filling filling = { .recipes = next++, .image = image, .buffers = buffers, .err = err };

		if (next < recipes + n && are_alike(filling.recipes, next))
			next++;
		filling.end = next;
		plan(&filling, threads);
		team_run(team, filling.n_tasks == 1, fill_tasks, &filling);
		r = filling.result;
	}
	for (uint32_t i = 0; i < threads; i++)
		buffers_free(&buffers[i]);
	free(buffers);
	return r;
}
