#include "kernels/matrices.h"

#include "common/transpose.h"
#include "common/util.h"

static int transpose_codes(const struct matrices *stack, uint32_t index, struct submatrix part, struct buffers *buffers,
			   struct columns *ret, struct error *err)
{
	const uint32_t low = coding_low_bits(stack->quantization[index].coding);
	uint8_t *rows = buffers_take(buffers, (size_t)part.n_rows * stack->cols);

	ret->values = lines_take(buffers, part.n_cols, part.n_rows);
	ret->low_bits = buffers_take(buffers, part.n_cols * sizeof *ret->low_bits);
	ret->high_bits = buffers_take(buffers, part.n_cols * sizeof *ret->high_bits);
	if (!rows || !ret->values.data || !ret->low_bits || !ret->high_bits)
		return error_no_memory(err);

	int r = stack->read(stack, index, part.first_row, part.n_rows, rows, err);
	if (r < 0)
		return r;
	transpose(ret->values.data, ret->values.pitch, rows + part.first_col, stack->cols, 1, part.n_cols, part.n_rows,
		  1);
	for (uint32_t col = 0; col < part.n_cols; col++) {
		ret->low_bits[col] = 8 * col;
		ret->high_bits[col] = 8 * col + low;
	}
	return 0;
}

/* Stores the numbers of one row's group, which is group `line` of the columns and lies in their supergroup `super`. */
static void store_group(const struct columns *out, const struct quantization *q, const struct weight_group *group,
			size_t row, size_t line, size_t super)
{
	const size_t scale_line = q->has_multipliers ? super : line, at = row * scale_size(q->scale_type);

	scales_store(line_at(out->scales, scale_line) + at, q->scale_type, &group->scale, 1);
	if (q->has_offsets)
		scales_store(line_at(out->offsets, scale_line) + at, q->scale_type, &group->offset, 1);
	if (q->asymmetric)
		line_at(out->zeros, line)[row] = group->zero;
	if (q->has_multipliers)
		line_at(out->scale_multipliers, line)[row] = (uint8_t)group->scale_multiplier;
	if (q->has_multipliers && q->has_offsets)
		line_at(out->offset_multipliers, line)[row] = (uint8_t)group->offset_multiplier;
}

static int transpose_groups(const struct matrices *stack, uint32_t index, struct submatrix part,
			    struct buffers *buffers, struct columns *ret, struct error *err)
{
	const struct quantization *q = &stack->quantization[index];
	const struct submatrix groups = submatrix_in_groups(part, q->group);
	const size_t per_row = DIV_ROUND_UP(stack->cols, q->group), size = scale_size(q->scale_type);
	struct weight_group *rows = buffers_take(buffers, part.n_rows * per_row * sizeof *rows);

	ret->scales = lines_take(buffers, groups.n_cols, part.n_rows * size);
	ret->offsets = lines_take(buffers, groups.n_cols, part.n_rows * size);
	ret->zeros = lines_take(buffers, groups.n_cols, part.n_rows);
	ret->scale_multipliers = lines_take(buffers, groups.n_cols, part.n_rows);
	ret->offset_multipliers = lines_take(buffers, groups.n_cols, part.n_rows);
	if (!rows || !ret->scales.data || !ret->offsets.data || !ret->zeros.data || !ret->scale_multipliers.data ||
	    !ret->offset_multipliers.data)
		return error_no_memory(err);

	int r = stack->read_groups(stack, index, part.first_row, part.n_rows, rows, err);
	for (size_t line = 0; r == 0 && line < groups.n_cols; line++) {
		const size_t group = groups.first_col + line;
		const size_t super = group * q->group / SUPERGROUP - part.first_col / SUPERGROUP;

		for (size_t row = 0; row < part.n_rows; row++)
			store_group(ret, q, &rows[row * per_row + group], row, line, super);
	}
	return r;
}

int matrices_read_columns(const struct matrices *stack, uint32_t index, struct submatrix part, struct buffers *buffers,
			  struct columns *ret, struct error *err)
{
	*ret = (struct columns){ 0 };
	if (stack->read_columns)
		return stack->read_columns(stack, index, part, buffers, ret, err);

	int r = transpose_codes(stack, index, part, buffers, ret, err);
	return r < 0 ? r : transpose_groups(stack, index, part, buffers, ret, err);
}
