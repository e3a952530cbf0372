#include "checkpoint/quant/weight.h"

#include "common/util.h"

static struct weight_extent make_extent(const struct weight *weight, const struct scheme *scheme, uint32_t rows,
					uint32_t cols)
{
	bool transposed = scheme ? scheme->format->transposed || (weight->transposed && !scheme->format->in_blocks)
				 : weight->transposed;
	uint64_t outer = transposed ? cols : rows, inner = transposed ? rows : cols;

	return (struct weight_extent){
		rows,
		cols,
		transposed,
		weight->stacked && !weight->flat ? SHAPE(weight->stacked, outer, inner)
						 : SHAPE(MAX(weight->stacked, 1) * outer, inner),
	};
}

uint32_t weight_group(const struct weight *weight, const struct scheme *scheme)
{
	return scheme->group ? MIN(scheme->group, weight->cols) : weight->cols;
}

struct weight_extent weight_values(const struct weight *weight, const struct scheme *scheme)
{
	if (!scheme)
		return make_extent(weight, NULL, weight->rows, weight->cols);

	const struct format *format = scheme->format;
	uint32_t fields = tensor_type_size(format->code_type) * 8 / coding_bits(format->coding);
	if (format->across_rows)
		return make_extent(weight, scheme, DIV_ROUND_UP(weight->rows, fields), weight->cols);
	if (!format->in_blocks)
		return make_extent(weight, scheme, weight->rows, DIV_ROUND_UP(weight->cols, fields));

	struct weight_extent extent = weight_scales(weight, scheme);
	extent.shape.dims[extent.shape.rank++] = scheme->group / fields;
	extent.cols *= scheme->group / fields;
	return extent;
}

struct weight_extent weight_scales(const struct weight *weight, const struct scheme *scheme)
{
	return make_extent(weight, scheme, scheme->block_rows ? DIV_ROUND_UP(weight->rows, scheme->block_rows) : 1,
			   DIV_ROUND_UP(weight->cols, weight_group(weight, scheme)));
}

struct weight_extent weight_zeros(const struct weight *weight, const struct scheme *scheme)
{
	return make_extent(weight, scheme, DIV_ROUND_UP(weight->rows, 32 / coding_bits(scheme->format->coding)),
			   weight_scales(weight, scheme).cols);
}
