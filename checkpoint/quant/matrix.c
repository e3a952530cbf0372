#include "checkpoint/quant/matrix.h"

#include <stdlib.h>

#include "checkpoint/quant/columns.h"
#include "checkpoint/quant/gguf_rows.h"
#include "common/util.h"
#include "common/vectorised.h"

/* ---- Floats ---- */

static int read_floats(const struct matrices *stack, const struct matrix *matrix, uint32_t first_row, uint32_t n_rows,
		       void *out, struct error *err)
{
	const struct grid grid = matrix_own_rows(matrix, matrix->values);
	enum dtype dtype = grid.tensor->dtype;
	size_t n = (size_t)n_rows * stack->cols;

	if (dtype == stack->dtype)
		return grid_read(&grid, first_row, n_rows, stack->cols, out, err);

	void *narrow = malloc(n * dtype_size(dtype));
	if (!narrow)
		return error_no_memory(err);
	int r = grid_read(&grid, first_row, n_rows, stack->cols, narrow, err);
	if (r == 0)
		dtype_to_f32(out, narrow, dtype, n);
	free(narrow);
	return r;
}

/* ---- GGUF's blocks ---- */

static bool is_quantized(const struct matrix *matrix)
{
	return matrix->quantization.coding != CODING_FLOAT;
}

/* GGUF neither transposes nor interleaves, so the rows are one run of blocks. */
static int read_blocks(const struct matrix *matrix, enum gguf_view view, uint32_t first_row, uint32_t n_rows, void *out,
		       struct error *err)
{
	const struct grid *grid = &matrix->values;

	return gguf_read_weights(grid->tensor, view, grid->first + (matrix->first_row + first_row) * grid->row_step,
				 n_rows * grid->row_step, out, err);
}

/* ---- Codes, scales and zeros ---- */

/* The rows of a grid that some rows of a matrix draw on. Each serves `height` stored rows. */
struct band {
	uint8_t *data;
	size_t pitch;
	uint32_t first, height;
};

static const uint8_t *band_row(const struct band *band, uint32_t stored)
{
	return band->data + (stored / band->height - band->first) * band->pitch;
}

/* Free band->data whatever the result. */
static int band_read(struct band *band, const struct grid *grid, uint32_t height, uint32_t cols,
		     const struct matrix *matrix, uint32_t first_row, uint32_t n_rows, struct error *err)
{
	uint32_t first = matrix_stored_row(matrix, first_row) / height;
	uint32_t rows = matrix_stored_row(matrix, first_row + n_rows - 1) / height - first + 1;
	size_t pitch = cols * tensor_type_size(grid->tensor->type);

	*band = (struct band){ malloc(rows * pitch), pitch, first, height };
	return band->data ? grid_read(grid, first, rows, cols, band->data, err) : error_no_memory(err);
}

VECTORISED void unpack_nibbles(uint8_t *restrict out, const uint8_t *in, size_t n)
{
	for (size_t i = 0; i < n / 2; i++) {
		out[2 * i] = in[i] & 15;
		out[2 * i + 1] = in[i] >> 4;
	}
	if (n % 2)
		out[n - 1] = in[n / 2] & 15;
}

static void flip_codes(uint8_t *codes, size_t n, uint8_t flip)
{
	for (size_t i = 0; i < n; i++)
		codes[i] ^= flip;
}

/* Takes the same field from each of n elements. */
static void unpack_across(uint8_t *restrict out, const uint8_t *in, size_t n, size_t element_size, uint32_t bit,
			  uint32_t bits)
{
	const uint32_t mask = (1U << bits) - 1;
	uint32_t word;

	for (size_t i = 0; element_size == sizeof word && i < n; i++) {
		memcpy(&word, in + i * sizeof word, sizeof word);
		out[i] = word >> bit & mask;
	}
	for (size_t i = 0; element_size != sizeof word && i < n; i++)
		out[i] = in[i * element_size + bit / 8] >> bit % 8 & mask;
}

/* Gives each of the [n_rows][cols] codes a byte. */
static int read_codes(const struct matrix *matrix, uint32_t first_row, uint32_t n_rows, uint32_t cols, uint8_t *out,
		      struct error *err)
{
	const struct format *format = matrix->scheme->format;
	const struct grid *grid = &matrix->values;
	uint32_t bits = coding_bits(format->coding), size = tensor_type_size(grid->tensor->type);
	uint32_t fields = size * 8 / bits;
	struct band band;

	int r = format->across_rows
			? band_read(&band, grid, fields, cols, matrix, first_row, n_rows, err)
			: band_read(&band, grid, 1, DIV_ROUND_UP(cols, fields), matrix, first_row, n_rows, err);
	for (uint32_t i = 0; r == 0 && i < n_rows; i++, out += cols) {
		uint32_t row = matrix_stored_row(matrix, first_row + i);
		uint32_t field = format->field_order ? format->field_order[row % fields] : row % fields;

		if (format->across_rows)
			unpack_across(out, band_row(&band, row), cols, size, field * bits, bits);
		else if (bits == 4)
			unpack_nibbles(out, band_row(&band, row), cols);
		else
			memcpy(out, band_row(&band, row), cols);
	}
	free(band.data);
	return r;
}

static int reorder_columns(uint8_t *codes, uint32_t rows, uint32_t cols, const uint32_t *order, struct error *err)
{
	uint8_t *copy = malloc(cols);

	if (!copy)
		return error_no_memory(err);
	for (; rows > 0; rows--, codes += cols) {
		memcpy(copy, codes, cols);
		for (uint32_t col = 0; col < cols; col++)
			codes[col] = copy[order[col]];
	}
	free(copy);
	return 0;
}

static uint64_t share_of(const struct matrix *matrix, const struct tensor *tensor)
{
	return tensor->size / matrix->per_tensor;
}

static uint64_t start_of(const struct matrix *matrix, const struct tensor *tensor, uint32_t index)
{
	return tensor->offset + index % matrix->per_tensor * share_of(matrix, tensor);
}

/* A matrix of floats has only the first of the tensors, and a symmetric one may lack the last. Announcing what is in
 * the page cache already costs a tenth as much as reading it, so one byte is tried first. */
static void will_read(const struct matrices *stack, uint32_t index)
{
	const struct matrix *matrix = (const struct matrix *)stack->source + index;
	const struct tensor *values = matrix->values.tensor;
	const struct tensor *tensors[] = { values, matrix->scales.tensor, matrix->zeros.tensor };

	if (file_has_cached(values->file, start_of(matrix, values, index) + share_of(matrix, values) / 3 * 2))
		return;
	for (size_t i = 0; i < ARRAY_SIZE(tensors) && tensors[i]; i++)
		file_will_read(tensors[i]->file, start_of(matrix, tensors[i], index), share_of(matrix, tensors[i]));
}

static int read_rows(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
		     struct error *err)
{
	const struct matrix *matrix = (const struct matrix *)stack->source + index;
	const size_t n = (size_t)n_rows * stack->cols;

	if (n == 0)
		return 0;
	if (is_gguf_quantized(matrix->values.tensor))
		return read_blocks(matrix, is_quantized(matrix) ? GGUF_CODES : GGUF_FLOATS, first_row, n_rows, out,
				   err);
	if (!matrix->scheme)
		return read_floats(stack, matrix, first_row, n_rows, out, err);

	const struct format *format = matrix->scheme->format;
	int r = read_codes(matrix, first_row, n_rows, stack->cols, out, err);
	if (r == 0 && format->flip)
		flip_codes(out, n, format->flip);
	if (r == 0 && matrix->quantization.input_order)
		r = reorder_columns(out, n_rows, stack->cols, matrix->quantization.input_order, err);
	return r;
}

static int read_zeros(const struct matrix *matrix, uint32_t first_row, uint32_t n_rows, uint32_t groups,
		      struct weight_group *out, struct error *err)
{
	struct buffers buffers = { 0 };
	struct lines zeros;

	int r = matrix_read_zeros(matrix, (struct submatrix){ first_row, n_rows, 0, groups }, &buffers, &zeros, err);
	for (size_t row = 0; r == 0 && row < n_rows; row++)
		for (size_t group = 0; group < groups; group++)
			out[row * groups + group].zero = line_at(zeros, group)[row];
	buffers_free(&buffers);
	return r;
}

static void unpack_scales(const struct matrix *matrix, const uint8_t *stored, struct weight_group *out, size_t n)
{
	const enum dtype dtype = matrix->scales.tensor->dtype;
	float scales[64];

	for (size_t first = 0; first < n; first += ARRAY_SIZE(scales)) {
		const size_t run = MIN(n - first, ARRAY_SIZE(scales));

		if (matrix->quantization.scale_type == SCALE_E8M0)
			for (size_t i = 0; i < run; i++)
				scales[i] = e8m0_to_f32(stored[first + i]);
		else
			dtype_to_f32(scales, stored + first * dtype_size(dtype), dtype, run);
		for (size_t i = 0; i < run; i++)
			out[first + i].scale = matrix->scheme->format->scales_divide ? 1 / scales[i] : scales[i];
	}
}

static int read_scales_and_zeros(const struct matrix *matrix, uint32_t first_row, uint32_t n_rows, uint32_t groups,
				 struct weight_group *out, struct error *err)
{
	uint32_t height = matrix->scheme->block_rows ? matrix->scheme->block_rows : UINT32_MAX;
	struct band band;

	int r = band_read(&band, &matrix->scales, height, groups, matrix, first_row, n_rows, err);
	for (uint32_t i = 0; r == 0 && i < n_rows; i++)
		unpack_scales(matrix, band_row(&band, matrix_stored_row(matrix, first_row + i)),
			      out + (size_t)i * groups, groups);
	free(band.data);
	if (r == 0 && matrix->quantization.asymmetric)
		r = read_zeros(matrix, first_row, n_rows, groups, out, err);
	return r;
}

static int read_groups(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
		       struct weight_group *out, struct error *err)
{
	const struct matrix *matrix = (const struct matrix *)stack->source + index;

	if (n_rows == 0)
		return 0;
	if (!matrix->scheme)
		return read_blocks(matrix, GGUF_GROUPS, first_row, n_rows, out, err);
	return read_scales_and_zeros(matrix, first_row, n_rows, DIV_ROUND_UP(stack->cols, matrix->quantization.group),
				     out, err);
}

/* ---- Stacks ---- */

enum dtype matrix_common_dtype(const struct matrix *matrices, size_t count)
{
	enum dtype common = DTYPE_NONE;

	for (size_t i = 0; i < count; i++) {
		const struct tensor *tensor = matrices[i].values.tensor;
		const enum dtype dtype = is_gguf_quantized(tensor) ? DTYPE_F32 : tensor->dtype;

		if (is_quantized(&matrices[i]))
			continue;
		if (common && dtype != common)
			return DTYPE_F32; /* neither 16-bit type holds the other */
		common = dtype;
	}
	return common ? common : DTYPE_BF16;
}

int matrix_stack(const struct matrix *matrices, uint32_t count, enum dtype dtype, uint32_t rows, uint32_t cols,
		 struct pool *pool, struct matrices *ret, struct error *err)
{
	bool quantized = false;

	*ret = (struct matrices){ dtype, rows, cols, .read = read_rows, .source = matrices, .will_read = will_read };
	ret->read_columns = matrix_read_columns;
	for (uint32_t i = 0; i < count; i++) {
		quantized |= is_quantized(&matrices[i]);
		ret->transposed |= matrices[i].values.col_step != 1;
	}
	if (!quantized)
		return 0;

	struct quantization *quantization = pool_alloc(pool, count, sizeof *quantization);
	if (!quantization)
		return error_no_memory(err);
	for (uint32_t i = 0; i < count; i++)
		quantization[i] = is_quantized(&matrices[i]) ? matrices[i].quantization : *matrix_quantization(ret, i);
	ret->quantization = quantization;
	ret->read_groups = read_groups;
	return 0;
}
