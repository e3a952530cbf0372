#include "checkpoint/quant/bind.h"

#include <math.h>
#include <stdlib.h>

#include "checkpoint/quant/columns.h"
#include "checkpoint/quant/decode.h"
#include "checkpoint/quant/gguf_rows.h"
#include "checkpoint/quant/match.h"
#include "common/util.h"

static uint32_t count_of(const struct weight *weight)
{
	return MAX(weight->stacked, 1);
}

static struct grid make_grid(const struct tensor *tensor, struct weight_extent extent, uint64_t index)
{
	return (struct grid){
		.tensor = tensor,
		.first = shape_elements(&tensor->shape) == 1 ? 0 : index * extent.rows * extent.cols,
		.row_step = extent.transposed ? 1 : extent.cols,
		.col_step = extent.transposed ? extent.rows : 1,
	};
}

/* One for each matrix of the weight; the tensor may have one for all. */
static int read_factors(struct layer_block *block, const struct match *match, const char *part, bool checked,
			float **ret, struct error *err)
{
	struct tensor_name name = match_part_name(block, match, part);
	const struct tensor *tensor = block_find(block, name.text);
	uint32_t count = count_of(&match->weight), stored = tensor && shape_elements(&tensor->shape) == 1 ? 1 : count;
	float *values;

	int r = block_read_floats(block, name.text, SHAPE(stored), &values, err);
	if (r < 0)
		return r;
	*ret = pool_alloc(&block->pool, count, sizeof **ret);
	if (!*ret)
		return error_no_memory(err);
	for (uint32_t i = 0; i < count; i++) {
		float value = values[i % stored];

		(*ret)[i] = match->scheme->format->outer_divides ? 1 / value : value;
		if (checked && !(isfinite((*ret)[i]) && (*ret)[i] > 0))
			return tensor_refuse(tensor, -EINVAL, err, "holds %g, which cannot be a scale", value);
	}
	return 0;
}

static int read_outer_scale(struct layer_block *block, const struct match *match, struct matrix *matrices,
			    struct error *err)
{
	float *scales;
	int r = read_factors(block, match, match->scheme->format->outer_scale, false, &scales, err);

	for (uint32_t i = 0; r == 0 && block->mode != LAYER_HEADERS_ONLY && i < count_of(&match->weight); i++) {
		matrices[i].quantization.outer_scale = scales[i];
		if (!isfinite(scales[i]))
			r = tensor_refuse(match_part(block, match, match->scheme->format->outer_scale), -EINVAL, err,
					  "gives a scale of %g", scales[i]);
	}
	return r;
}

static int read_rounding(struct layer_block *block, const struct match *match, struct matrix *matrices,
			 struct error *err)
{
	const struct scheme *scheme = match->scheme;
	const char *part = match_input_scale(block, match);
	struct rounding rounding = { scheme->rounding,
				     scheme->rounding_group ? scheme->rounding_group : match->weight.cols, 1,
				     scheme->power_of_two };
	const bool scaled = scheme_has_input_scale(scheme);
	float *scales = NULL;

	block_take(block, match_part(block, match, part));
	/* Exact inputs need no zero point, and a scheme that rounds with one is refused below. */
	block_take(block, match_part(block, match, "input_zero_point"));
	if (block->mode != LAYER_QUANTIZED_ACTIVATIONS || match->weight.as_floats)
		return 0;
	if (scaled && !part && scheme->format->activation_scales[0] && !scheme->other_rounding)
		return block_missing(block, match_part_name(block, match, scheme->format->activation_scales[0]).text,
				     err);
	if (scheme->other_rounding || (scaled && !part))
		return tensor_refuse(match->codes, -ENOTSUP, err,
				     "is meant for activations that are rounded otherwise than to NVFP4, to dynamic "
				     "INT8, or to FP8 by a "
				     "static scale, per token or per 128 values; use --activations exact");

	int r = scaled ? read_factors(block, match, part, true, &scales, err) : 0;
	for (uint32_t i = 0; r == 0 && rounding.kind != ROUNDING_NONE && i < count_of(&match->weight); i++) {
		matrices[i].quantization.rounding = rounding;
		if (scales)
			matrices[i].quantization.rounding.scale = scales[i];
	}
	return r;
}

/* Sorts the columns by group. Returns false unless that gives every group its full size, the last one aside. */
static bool sort_by_group(const int32_t *groups, uint32_t cols, uint32_t group, uint32_t *filled, uint32_t *order)
{
	for (uint32_t col = 0; col < cols; col++) {
		uint64_t start = (uint64_t)(uint32_t)groups[col] * group;

		if (start >= cols || filled[groups[col]] == MIN(group, cols - start))
			return false;
		order[start + filled[groups[col]]++] = col;
	}
	return true;
}

static bool groups_are_in_order(const int32_t *groups, uint32_t cols, uint32_t group)
{
	uint32_t differences = 0;

	for (uint32_t index = 0, start = 0; start < cols; index++, start += group)
		for (uint32_t col = start; col < MIN(start + group, cols); col++)
			differences |= (uint32_t)groups[col] ^ index;
	return differences == 0;
}

static int read_input_order(struct layer_block *block, const struct match *match, struct quantization *q,
			    struct error *err)
{
	struct tensor_name name = match_part_name(block, match, match->scheme->format->group_index);
	uint32_t cols = match->weight.cols;
	int32_t *groups;

	int r = block_read_integers(block, name.text, SHAPE(cols), &groups, err);
	if (r < 0 || block->mode == LAYER_HEADERS_ONLY || groups_are_in_order(groups, cols, q->group))
		return r;

	uint32_t *order = pool_alloc(&block->pool, cols, sizeof *order);
	uint32_t *filled = pool_alloc(&block->pool, DIV_ROUND_UP(cols, q->group), sizeof *filled);
	if (!order || !filled)
		return error_no_memory(err);
	if (!sort_by_group(groups, cols, q->group, filled, order))
		return tensor_refuse(block_find(block, name.text), -EINVAL, err,
				     "does not divide the %u inputs into groups of %u", cols, q->group);
	q->input_order = order;
	return 0;
}

/* Symmetric GPTQ and AWQ store their zeros all the same. A back end is smaller and faster without them. */
static int drop_idle_zeros(struct matrix *matrix, const struct weight *weight, struct error *err)
{
	const struct scheme *scheme = matrix->scheme;
	const struct submatrix all = { 0, weight->rows, 0, weight_zeros(weight, scheme).cols };
	const int middle = 1 << (coding_bits(scheme->format->coding) - 1);
	struct buffers buffers = { 0 };
	struct lines zeros;
	uint8_t differences = 0;

	int r = matrix_read_zeros(matrix, all, &buffers, &zeros, err);
	const uint8_t first = r == 0 ? *zeros.data : 0;
	for (size_t group = 0; r == 0 && group < all.n_cols; group++)
		for (size_t row = 0; row < all.n_rows; row++)
			differences |= line_at(zeros, group)[row] ^ first;
	buffers_free(&buffers);

	/* A symmetric file may be labelled with either format, whichever it has. */
	const int stored = first - scheme->zero_offset;
	const bool is_middle = scheme->symmetric ? stored == middle || stored == middle - 1 : first == middle;

	matrix->quantization.asymmetric = differences || !is_middle;
	if (r == 0 && scheme->symmetric && !differences && !is_middle)
		return tensor_refuse(matrix->zeros.tensor, -EINVAL, err,
				     "makes every zero point %d, but " CONFIG_FILE
				     " says that they are symmetric, and so %d",
				     first, middle);
	return r;
}

/* Each matrix would have its own of these parts, and no exporter stacks them. */
static int read_input_parts(struct layer_block *block, const struct match *match, struct matrix *matrix,
			    struct error *err)
{
	const struct format *format = match->scheme->format;
	float *smoothing = NULL;
	int r = 0;

	if (!match->weight.stacked && match_part(block, match, format->group_index))
		r = read_input_order(block, match, &matrix->quantization, err);
	else if (match->scheme->shuffled)
		r = block_missing(block, match_part_name(block, match, format->group_index).text, err);
	if (r == 0 && !match->weight.stacked && match_part(block, match, format->smoothing))
		r = block_read_floats(block, match_part_name(block, match, format->smoothing).text,
				      SHAPE(match->weight.cols), &smoothing, err);
	matrix->quantization.input_scale = smoothing;
	return r;
}

static int bind_quantized(struct layer_block *block, const struct match *match, struct matrix *matrices,
			  struct error *err)
{
	const struct weight *weight = &match->weight;
	const struct scheme *scheme = match->scheme;

	for (uint32_t i = 0; i < count_of(weight); i++) {
		matrices[i] = (struct matrix){
			.values = make_grid(match->codes, weight_values(weight, scheme), i),
			.row_step = 1,
			.per_tensor = count_of(weight),
			.scheme = scheme,
			.scales = make_grid(match->scales, weight_scales(weight, scheme), i),
			.quantization = { scheme->format->coding, match->scale_type, weight_group(weight, scheme),
					  scheme->has_zeros, .outer_scale = 1 },
		};
		if (match->zeros)
			matrices[i].zeros = make_grid(match->zeros, weight_zeros(weight, scheme), i);
	}
	block->uses_scheme[scheme - block->schemes->items] = true;
	block_take(block, match->codes);
	block_take(block, match->scales);
	block_take(block, match->zeros);
	block_take(block, match_part(block, match, scheme->format->shape));
	block_take(block, match_part(block, match, scheme->format->redundant));

	int r = scheme->format->outer_scale ? read_outer_scale(block, match, matrices, err) : 0;
	if (r == 0)
		r = read_rounding(block, match, matrices, err);
	if (r == 0)
		r = read_input_parts(block, match, matrices, err);
	for (uint32_t i = 0; r == 0 && match->zeros && block->mode != LAYER_HEADERS_ONLY && i < count_of(weight); i++)
		r = drop_idle_zeros(&matrices[i], weight, err);
	return r;
}

int bind_weight(struct layer_block *block, const struct weight *weight, struct matrix *ret, struct error *err)
{
	const struct tensor *tensor = block_find(block, weight->name.text);
	struct weight_extent extent = weight_values(weight, NULL);
	struct match match;

	if (!tensor || (!tensor->gguf_type && !dtype_is_float(tensor->dtype))) {
		int r = match_find(block, weight, &match, err);

		return r != 0 ? r : bind_quantized(block, &match, ret, err);
	}
	block_take(block, tensor);
	for (uint32_t i = 0; i < count_of(weight); i++) {
		ret[i] = (struct matrix){ make_grid(tensor, extent, i), .row_step = 1, .per_tensor = count_of(weight) };
		if (is_gguf_quantized(tensor) && !weight->as_floats)
			ret[i].quantization = tensor->gguf_type->quantization;
	}

	int r = tensor_check_gguf_type(tensor, err);
	return r < 0 ? r : tensor_check_shape(tensor, extent.shape, err);
}

int bind_decoded(struct layer_block *block, const struct weight *weight, struct matrices *ret,
		 const struct format **ret_format, struct error *err)
{
	struct matrix *matrix = pool_alloc(&block->pool, 1, sizeof *matrix);
	struct matrices *stored = pool_alloc(&block->pool, 1, sizeof *stored);
	struct match match;

	if (!matrix || !stored)
		return error_no_memory(err);

	int r = match_find(block, weight, &match, err);
	if (r != 0)
		return r;
	match.weight.as_floats = true;
	r = bind_quantized(block, &match, matrix, err);
	if (r == 0)
		r = matrix_stack(matrix, 1, DTYPE_F32, match.weight.rows, match.weight.cols, &block->pool, stored, err);
	*ret = decoded_view(stored);
	*ret_format = match.scheme->format;
	return r;
}
