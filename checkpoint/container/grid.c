#include "checkpoint/container/grid.h"

#include <stdlib.h>

#include "common/transpose.h"
#include "common/util.h"

/* A transposed grid is read this many stored rows at a time. Each output row then grows by whole cache lines, and at
 * published widths the band stays in the L2 cache. */
#define BAND_ROWS 64

/* Copying a gap of up to this many bytes costs less than the system call that would skip it. */
#define MAX_GAP_BYTES 2048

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
