#include "checkpoint/quant/columns.h"

#include "checkpoint/quant/gguf_rows.h"
#include "checkpoint/quant/zeros.h"
#include "common/util.h"
#include "common/vectorised.h"

/* ---- Grids in which an element serves several rows ---- */

/* Returns the elements that a part draws on, if each serves `height` stored rows. */
static struct submatrix covering(const struct matrix *matrix, struct submatrix part, uint32_t height)
{
	const uint32_t first = matrix_stored_row(matrix, part.first_row) / height;
	const uint32_t last = matrix_stored_row(matrix, part.first_row + part.n_rows - 1) / height;

	return (struct submatrix){ first, last - first + 1, part.first_col, part.n_cols };
}

TEMPLATE void repeat_as(uint8_t *restrict out, const uint8_t *element, size_t n, size_t size)
{
	for (size_t i = 0; i < n; i++)
		memcpy(out + i * size, element, size);
}

static void repeat(uint8_t *out, const uint8_t *element, size_t n, size_t size)
{
	if (size == 4)
		repeat_as(out, element, n, 4);
	else if (size == 2)
		repeat_as(out, element, n, 2);
	else
		memset(out, *element, n);
}

/* Replaces lines that hold the covering() of a part with lines that have an element for each of its rows. */
static int spread_to_rows(const struct matrix *matrix, struct submatrix part, uint32_t height, size_t size,
			  struct buffers *buffers, struct lines *lines, struct error *err)
{
	const struct lines in = *lines;
	const uint32_t first = covering(matrix, part, height).first_row;

	*lines = lines_take(buffers, part.n_cols, part.n_rows * size);
	if (!lines->data)
		return error_no_memory(err);
	for (uint32_t row = 0, n; row < part.n_rows; row += n) {
		const uint32_t stored = matrix_stored_row(matrix, part.first_row + row);

		n = MIN((height - 1 - stored % height) / matrix->row_step + 1, part.n_rows - row);
		for (size_t col = 0; col < part.n_cols; col++)
			repeat(line_at(*lines, col) + row * size, line_at(in, col) + (stored / height - first) * size,
			       n, size);
	}
	return 0;
}

/* The even bytes of a word hold its first four rows, in their low nibbles and then in their high ones. The odd bytes
 * hold the other four in the same way. */
VECTORISED static void unpack_awq_order(uint8_t *restrict out, const uint8_t *in, size_t n_words)
{
	for (size_t i = 0; i < n_words; i++) {
		uint32_t word;

		memcpy(&word, in + i * sizeof word, sizeof word);

		const uint32_t even = word & 0x00ff00ff, odd = word >> 8 & 0x00ff00ff;
		const uint32_t low = (even | even >> 8) & 0xffff, high = (odd | odd >> 8) & 0xffff;
		const uint32_t rows[2] = { (low | low << 12) & 0x0f0f0f0f, (high | high << 12) & 0x0f0f0f0f };

		memcpy(out + i * sizeof rows, &rows[0], sizeof *rows);
		memcpy(out + i * sizeof rows + sizeof *rows, &rows[1], sizeof *rows);
	}
}

/* Gives a byte to each field of a grid whose elements pack consecutive rows. */
static int read_across_rows(const struct matrix *matrix, const struct grid *grid, struct submatrix part,
			    struct buffers *buffers, struct lines *ret, struct error *err)
{
	const struct format *format = matrix->scheme->format;
	const uint32_t bits = coding_bits(format->coding), fields = tensor_type_size(grid->tensor->type) * 8 / bits;
	const struct submatrix stored = covering(matrix, part, fields);
	struct lines in;

	int r = grid_read_columns(grid, stored, buffers, &in, err);
	if (r == 0 && grid == &matrix->zeros && matrix->scheme->zero_offset)
		r = zeros_restore(matrix, in, part.n_cols, stored.n_rows, err);
	if (r < 0)
		return r;
	*ret = bits == 8 ? in : lines_take(buffers, part.n_cols, 2 * in.pitch);
	if (!ret->data)
		return error_no_memory(err);

	/* Lines without gaps are unpacked together. */
	const size_t n_rows = (size_t)stored.n_rows * fields, dense = ret->pitch == n_rows ? part.n_cols : 1;

	for (size_t col = 0; bits == 4 && col < part.n_cols; col += dense)
		if (format->field_order)
			unpack_awq_order(line_at(*ret, col), line_at(in, col), dense * stored.n_rows);
		else
			unpack_nibbles(line_at(*ret, col), line_at(in, col), dense * n_rows);
	ret->data += matrix_stored_row(matrix, part.first_row) % fields;
	return matrix->row_step == 1 ? 0 : spread_to_rows(matrix, part, 1, 1, buffers, ret, err);
}

/* ---- Floats ---- */

static int read_floats(const struct matrices *stack, const struct matrix *matrix, struct submatrix part,
		       struct buffers *buffers, struct lines *ret, struct error *err)
{
	const struct grid grid = matrix_own_rows(matrix, matrix->values);

	int r = grid_read_columns(&grid, part, buffers, ret, err);
	if (r < 0 || grid.tensor->dtype == stack->dtype)
		return r;

	const struct lines narrow = *ret;

	*ret = lines_take(buffers, part.n_cols, part.n_rows * sizeof(float));
	if (!ret->data)
		return error_no_memory(err);
	for (size_t col = 0; col < part.n_cols; col++)
		dtype_to_f32((void *)line_at(*ret, col), line_at(narrow, col), grid.tensor->dtype, part.n_rows);
	return 0;
}

/* ---- Codes, scales and zeros ---- */

/* `width` is the number of bits from one stored column's code to the next. */
static void locate_codes(uint32_t *restrict positions, const uint32_t *order, struct submatrix part, uint32_t first,
			 uint32_t width)
{
	for (uint32_t i = 0; order && i < part.n_cols; i++)
		positions[i] = (order[part.first_col + i] - first) * width;
	for (uint32_t i = 0; !order && i < part.n_cols; i++)
		positions[i] = (part.first_col + i - first) * width;
}

static int read_codes(const struct matrix *matrix, uint32_t cols, struct submatrix part, struct buffers *buffers,
		      struct columns *ret, struct error *err)
{
	const struct format *format = matrix->scheme->format;
	const struct grid grid = matrix_own_rows(matrix, matrix->values);
	const uint32_t *order = matrix->quantization.input_order, bits = coding_bits(format->coding);
	const uint32_t per_element = format->across_rows ? 1 : tensor_type_size(grid.tensor->type) * 8 / bits;
	const struct submatrix whole_rows = { part.first_row, part.n_rows, 0, cols };
	const struct submatrix stored = submatrix_in_groups(order ? whole_rows : part, per_element);

	ret->flip = format->flip;
	ret->low_bits = buffers_take(buffers, part.n_cols * sizeof *ret->low_bits);
	if (!ret->low_bits)
		return error_no_memory(err);
	locate_codes(ret->low_bits, order, part, stored.first_col * per_element, format->across_rows ? 8 : bits);
	if (format->across_rows)
		return read_across_rows(matrix, &matrix->values, stored, buffers, &ret->values, err);
	return grid_read_bytes(&grid, stored, buffers, &ret->values, err);
}

static int read_scales(const struct matrix *matrix, struct submatrix groups, struct buffers *buffers, struct lines *ret,
		       struct error *err)
{
	const uint32_t height = matrix->scheme->block_rows ? matrix->scheme->block_rows : UINT32_MAX;
	const struct grid own = matrix_own_rows(matrix, matrix->scales);

	if (height == 1)
		return grid_read_columns(&own, groups, buffers, ret, err);

	int r = grid_read_columns(&matrix->scales, covering(matrix, groups, height), buffers, ret, err);
	return r < 0 ? r
		     : spread_to_rows(matrix, groups, height, tensor_type_size(own.tensor->type), buffers, ret, err);
}

static void invert_scales(struct lines scales, struct submatrix groups)
{
	for (size_t group = 0; group < groups.n_cols; group++) {
		float *line = (void *)line_at(scales, group);

		for (size_t row = 0; row < groups.n_rows; row++)
			line[row] = 1 / line[row];
	}
}

int matrix_read_zeros(const struct matrix *matrix, struct submatrix groups, struct buffers *buffers, struct lines *ret,
		      struct error *err)
{
	return read_across_rows(matrix, &matrix->zeros, groups, buffers, ret, err);
}

int matrix_read_columns(const struct matrices *stack, uint32_t index, struct submatrix part, struct buffers *buffers,
			struct columns *ret, struct error *err)
{
	const struct matrix *matrix = (const struct matrix *)stack->source + index;
	const struct grid own = matrix_own_rows(matrix, matrix->values);

	if (matrix->quantization.coding == CODING_FLOAT)
		return read_floats(stack, matrix, part, buffers, &ret->values, err);
	if (!matrix->scheme)
		return gguf_read_columns(&own, part, buffers, ret, err);

	const struct submatrix groups = submatrix_in_groups(part, matrix->quantization.group);

	int r = read_codes(matrix, stack->cols, part, buffers, ret, err);
	if (r == 0)
		r = read_scales(matrix, groups, buffers, &ret->scales, err);
	if (r == 0 && matrix->scheme->format->scales_divide)
		invert_scales(ret->scales, groups);
	if (r == 0 && matrix->quantization.asymmetric)
		r = matrix_read_zeros(matrix, groups, buffers, &ret->zeros, err);
	return r;
}
