#include "checkpoint/container/grid.h"

#include <stdlib.h>

#include "checkpoint/container/gguf_types.h"
#include "common/transpose.h"
#include "common/util.h"

/* A transposed grid is read this many stored rows at a time. Each output row then grows by whole cache lines, and at
 * published widths the band stays in the L2 cache. */
#define BAND_ROWS 64

/* Copying a gap of up to this many bytes costs less than the system call that would skip it. */
#define MAX_GAP_BYTES 2048

#define SPLIT_BAND_BYTES (128 << 10)

/* ---- By rows ---- */

static int read_plain(const struct grid *grid, uint64_t start, uint32_t rows, uint32_t cols, void *out,
		      struct error *err)
{
	const struct tensor *tensor = grid->tensor;
	size_t size = tensor_type_size(tensor->type);

	if (grid->row_step == cols)
		return file_read(tensor->file, start, size * rows * cols, out, err);
	return file_read_runs(tensor->file, start, size * cols, size * grid->row_step, rows, out, err);
}

static int read_transposed(const struct grid *grid, uint64_t start, uint32_t rows, uint32_t cols, char *out,
			   struct error *err)
{
	const struct tensor *tensor = grid->tensor;
	size_t size = tensor_type_size(tensor->type), span = (rows - 1) * grid->row_step + 1;
	bool read_gaps = (grid->col_step - span) * size <= MAX_GAP_BYTES;
	size_t pitch = read_gaps ? grid->col_step : span;
	void *band = malloc(BAND_ROWS * pitch * size);
	int r = band ? 0 : error_no_memory(err);

	for (uint32_t col = 0; r == 0 && col < cols; col += BAND_ROWS) {
		uint64_t offset = start + col * grid->col_step * size;
		uint32_t n = MIN(cols - col, BAND_ROWS);

		if (read_gaps)
			r = file_read(tensor->file, offset, ((n - 1) * pitch + span) * size, band, err);
		else
			r = file_read_runs(tensor->file, offset, span * size, grid->col_step * size, n, band, err);
		if (r == 0)
			transpose(out + col * size, cols * size, band, pitch * size, grid->row_step, rows, n, size);
	}
	free(band);
	return r;
}

int grid_read(const struct grid *grid, uint32_t first_row, uint32_t rows, uint32_t cols, void *out, struct error *err)
{
	const struct tensor *tensor = grid->tensor;
	uint64_t start = tensor->offset + (grid->first + first_row * grid->row_step) * tensor_type_size(tensor->type);

	if (grid->col_step == 1)
		return read_plain(grid, start, rows, cols, out, err);
	return read_transposed(grid, start, rows, cols, out, err);
}

/* ---- By columns ---- */

static uint64_t bytes_of(const struct tensor *tensor, uint64_t elements)
{
	const struct gguf_type *type = tensor->gguf_type;

	return type ? elements / type->block_weights * type->block_bytes : elements * tensor_type_size(tensor->type);
}

/* Reads `count` runs of `length` elements, which are `step` elements apart, from the first element of a part on. */
static int read_runs(const struct grid *grid, struct submatrix part, size_t count, uint64_t length, uint64_t step,
		     struct buffers *buffers, struct lines *ret, struct error *err)
{
	const struct tensor *tensor = grid->tensor;
	const uint64_t first = grid->first + part.first_row * grid->row_step + part.first_col * grid->col_step;
	const uint64_t start = tensor->offset + bytes_of(tensor, first);
	const size_t size = bytes_of(tensor, length), stride = count > 1 ? bytes_of(tensor, step) : size;
	const bool read_gaps = stride - size <= MAX_GAP_BYTES;

	*ret = lines_take(buffers, count, read_gaps ? stride : size);
	if (!ret->data)
		return error_no_memory(err);
	if (read_gaps)
		return file_read(tensor->file, start, (count - 1) * stride + size, ret->data, err);
	return file_read_runs(tensor->file, start, size, stride, count, ret->data, err);
}

/* Gives a line for each `size` bytes of the rows of a grid that is not transposed. */
static int transpose_rows(const struct grid *grid, struct submatrix part, size_t size, struct buffers *buffers,
			  struct lines *ret, struct error *err)
{
	const size_t count = bytes_of(grid->tensor, part.n_cols) / size;
	struct lines rows;

	*ret = lines_take(buffers, count, part.n_rows * size);

	int r = ret->data ? read_runs(grid, part, part.n_rows, part.n_cols, grid->row_step, buffers, &rows, err)
			  : error_no_memory(err);
	if (r == 0)
		transpose(ret->data, ret->pitch, rows.data, rows.pitch, 1, count, part.n_rows, size);
	return r;
}

int grid_read_columns(const struct grid *grid, struct submatrix part, struct buffers *buffers, struct lines *ret,
		      struct error *err)
{
	const size_t size = bytes_of(grid->tensor, 1), span = (part.n_rows - 1) * grid->row_step + 1;

	if (grid->col_step == 1)
		return transpose_rows(grid, part, size, buffers, ret, err);

	int r = read_runs(grid, part, part.n_cols, span, grid->col_step, buffers, ret, err);
	if (r < 0 || grid->row_step == 1)
		return r;

	const struct lines interleaved = *ret;

	*ret = lines_take(buffers, part.n_cols, part.n_rows * size);
	if (!ret->data)
		return error_no_memory(err);
	for (size_t col = 0; col < part.n_cols; col++)
		pick_elements(line_at(*ret, col), line_at(interleaved, col), grid->row_step, part.n_rows, size);
	return 0;
}

/* The words go through one small buffer, which stays in the cache however large the part is. */
static int split_columns(const struct grid *grid, struct submatrix part, struct buffers *buffers, struct lines *ret,
			 struct error *err)
{
	const uint32_t band_cols = MAX(SPLIT_BAND_BYTES / sizeof(uint32_t) / part.n_rows, 1);

	*ret = lines_take(buffers, sizeof(uint32_t) * part.n_cols, part.n_rows);
	if (!ret->data)
		return error_no_memory(err);

	const size_t taken = buffers->taken;
	int r = 0;

	for (uint32_t col = 0; r == 0 && col < part.n_cols; col += band_cols) {
		const struct submatrix band = { part.first_row, part.n_rows, part.first_col + col,
						MIN(band_cols, part.n_cols - col) };
		struct lines words;

		buffers_rewind(buffers, taken);
		r = grid_read_columns(grid, band, buffers, &words, err);
		for (size_t i = 0; r == 0 && i < band.n_cols; i++)
			split_words(line_at(*ret, sizeof(uint32_t) * (col + i)), ret->pitch, line_at(words, i),
				    part.n_rows);
	}
	return r;
}

int grid_read_bytes(const struct grid *grid, struct submatrix part, struct buffers *buffers, struct lines *ret,
		    struct error *err)
{
	if (grid->col_step == 1)
		return transpose_rows(grid, part, 1, buffers, ret, err);
	return (bytes_of(grid->tensor, 1) == 1 ? grid_read_columns : split_columns)(grid, part, buffers, ret, err);
}
