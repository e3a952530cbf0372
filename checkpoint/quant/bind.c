#include "checkpoint/quant/bind.h"

#include <math.h>
#include <stdlib.h>

#include "checkpoint/quant/columns.h"
#include "checkpoint/quant/gguf_rows.h"
#include "common/util.h"

/* A weight, on the supposition that it is stored under a scheme. */
struct match {
	const struct weight *weight;
	const struct scheme *scheme;
	const struct tensor *codes, *scales, *zeros;
	enum scale_type scale_type;
};

static uint32_t count_of(const struct weight *weight)
{
	return MAX(weight->stacked, 1);
}

static const struct tensor *find_part(const struct layer_block *block, const struct weight *weight, const char *part)
{
	return part ? block_find(block, weight_part(weight->name.text, part).text) : NULL;
}

/* The first of the parts that exists, or else the first. */
static const char *choose_part(const struct layer_block *block, const struct weight *weight, const char *const *parts,
			       size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (find_part(block, weight, parts[i]))
			return parts[i];
	return parts[0];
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

/* ---- Headers ---- */

static int check_scale_type(struct match *match, struct error *err)
{
	static const struct {
		const char *name;
		enum scale_type type;
		bool usual; /* allowed where the format names no type */
	} types[] = {
		{ "F32", SCALE_F32, true },	 { "F16", SCALE_F16, true }, { "BF16", SCALE_BF16, true },
		{ "F8_E8M0", SCALE_E8M0, true }, { "F8_E4M3", SCALE_E4M3 },  { "U8", SCALE_E8M0 },
	};
	const char *wanted = match->scheme->format->scale_type, *found = match->scales->type;
	bool e8m0 = wanted && strcmp(wanted, "F8_E4M3") != 0;

	for (size_t i = 0; i < ARRAY_SIZE(types); i++) {
		match->scale_type = types[i].type;
		if (strcmp(found, types[i].name) == 0 &&
		    (wanted ? types[i].type == (e8m0 ? SCALE_E8M0 : SCALE_E4M3) : types[i].usual))
			return 0;
	}
	return tensor_refuse(match->scales, -ENOTSUP, err, "is %s, but must be %s", found,
			     wanted ? wanted : "F32, F16, BF16 or F8_E8M0");
}

static int match_scales(const struct layer_block *block, struct match *match, struct error *err)
{
	const struct format *format = match->scheme->format;
	const char *part = choose_part(block, match->weight, format->scales, ARRAY_SIZE(format->scales));
	struct weight_extent extent = weight_scales(match->weight, match->scheme);

	match->scales = find_part(block, match->weight, part);
	if (!match->scales)
		return tensor_refuse(match->codes, -ENOENT, err, "is quantized, but its scales (%s) are missing",
				     weight_part(match->weight->name.text, part).text);
	bool one_for_all = extent.rows * extent.cols == 1 && shape_elements(&match->scales->shape) == 1;
	int r = one_for_all ? 0 : tensor_check_extent(match->scales, extent.shape, err);
	return r < 0 ? r : check_scale_type(match, err);
}

static int match_zeros(const struct layer_block *block, struct match *match, struct error *err)
{
	struct tensor_name name = weight_part(match->weight->name.text, match->scheme->format->zeros);

	match->zeros = block_find(block, name.text);
	if (!match->zeros)
		return block_missing(block, name.text, err);
	if (match->zeros->dtype != DTYPE_I32)
		return tensor_refuse(match->zeros, -ENOTSUP, err, "is %s, but must be I32", match->zeros->type);
	return tensor_check_shape(match->zeros, weight_zeros(match->weight, match->scheme).shape, err);
}

/* Returns 0 if the codes are not this scheme's, and 1 if everything fits it. */
static int try_scheme(const struct layer_block *block, struct match *match, struct error *err)
{
	const struct format *format = match->scheme->format;

	match->codes = find_part(block, match->weight, format->codes);
	if (!match->codes || strcmp(match->codes->type, format->code_type) != 0)
		return 0;
	if (match->weight->stacked && !format->stacks)
		return tensor_refuse(match->codes, -ENOTSUP, err,
				     "holds every expert, which is served only in FP8 and in gpt-oss's MXFP4");

	int r = tensor_check_shape(match->codes, weight_values(match->weight, match->scheme).shape, err);
	if (r == 0)
		r = match_scales(block, match, err);
	if (r == 0 && match->scheme->has_zeros)
		r = match_zeros(block, match, err);
	return r < 0 ? r : 1;
}

static bool mean_the_same(const struct layer_block *block, const struct weight *weight, const struct scheme *a,
			  const struct scheme *b)
{
	if (a->format != b->format || a->block_rows != b->block_rows || a->has_zeros != b->has_zeros ||
	    weight_group(weight, a) != weight_group(weight, b))
		return false;
	return block->mode != LAYER_QUANTIZED_ACTIVATIONS ||
	       (a->rounding == b->rounding && a->rounding_group == b->rounding_group &&
		a->other_rounding == b->other_rounding);
}

static int explain_no_scheme(const struct layer_block *block, const struct weight *weight, struct error *err)
{
	const struct tensor *part = block_find_part(block, weight->name.text);

	if (!part)
		return block_missing(block, weight->name.text, err);
	return tensor_refuse(part, -ENOTSUP, err, "is %s, but " CONFIG_FILE " declares no quantization that has it so",
			     part->type);
}

/* A config may list several schemes, by patterns of names that need not be those on disk. The tensors tell. */
static int find_match(const struct layer_block *block, const struct weight *weight, struct match *ret,
		      struct error *err)
{
	const struct schemes *schemes = &block->config->schemes;
	int misfit = 0;

	*ret = (struct match){ weight };
	for (const struct scheme *scheme = schemes->items; scheme < schemes->items + schemes->count; scheme++) {
		struct match match = { weight, scheme };
		int r = try_scheme(block, &match, misfit ? NULL : err);

		if (r < 0 && !misfit)
			misfit = r;
		if (r > 0 && ret->scheme && !mean_the_same(block, weight, ret->scheme, scheme))
			return tensor_refuse(match.codes, -ENOTSUP, err, "fits two of the schemes in " CONFIG_FILE);
		if (r > 0)
			*ret = match;
	}
	if (ret->scheme)
		return 0;
	return misfit ? misfit : explain_no_scheme(block, weight, err);
}

/* ---- Values ---- */

/* One for each matrix of the weight; the tensor may have one for all. */
static int read_factors(struct layer_block *block, const struct match *match, const char *part, bool checked,
			float **ret, struct error *err)
{
	struct tensor_name name = weight_part(match->weight->name.text, part);
	const struct tensor *tensor = block_find(block, name.text);
	uint32_t count = count_of(match->weight), stored = tensor && shape_elements(&tensor->shape) == 1 ? 1 : count;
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

	for (uint32_t i = 0; r == 0 && block->mode != LAYER_HEADERS_ONLY && i < count_of(match->weight); i++) {
		matrices[i].quantization.outer_scale = scales[i];
		if (!isfinite(scales[i]))
			r = tensor_refuse(find_part(block, match->weight, match->scheme->format->outer_scale), -EINVAL,
					  err, "gives a scale of %g", scales[i]);
	}
	return r;
}

static int read_rounding(struct layer_block *block, const struct match *match, struct matrix *matrices,
			 struct error *err)
{
	const struct scheme *scheme = match->scheme;
	const char *part = choose_part(block, match->weight, scheme->format->activation_scales,
				       ARRAY_SIZE(scheme->format->activation_scales));
	struct rounding rounding = { scheme->rounding,
				     scheme->rounding_group ? scheme->rounding_group : match->weight->cols, 1 };
	bool scaled = rounding.kind == ROUNDING_E4M3_STATIC || rounding.kind == ROUNDING_NVFP4;
	float *scales = NULL;

	block_take(block, find_part(block, match->weight, part));
	if (block->mode != LAYER_QUANTIZED_ACTIVATIONS)
		return 0;
	if (scheme->other_rounding || (scaled && !part))
		return tensor_refuse(match->codes, -ENOTSUP, err,
				     "is meant for activations that are rounded otherwise than to NVFP4, to dynamic "
				     "INT8, or to FP8 by a "
				     "static scale, per token or per 128 values; use --activations exact");

	int r = scaled ? read_factors(block, match, part, true, &scales, err) : 0;
	for (uint32_t i = 0; r == 0 && rounding.kind != ROUNDING_NONE && i < count_of(match->weight); i++) {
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
	struct tensor_name name = weight_part(match->weight->name.text, match->scheme->format->group_index);
	uint32_t cols = match->weight->cols;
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
static int drop_idle_zeros(const struct match *match, struct matrix *matrix, struct error *err)
{
	const struct submatrix all = { 0, match->weight->rows, 0, weight_zeros(match->weight, match->scheme).cols };
	const uint8_t middle = 1 << (coding_bits(match->scheme->format->coding) - 1);
	struct buffers buffers = { 0 };
	struct lines zeros;
	uint8_t differences = 0;

	int r = matrix_read_zeros(matrix, all, &buffers, &zeros, err);
	for (size_t group = 0; r == 0 && group < all.n_cols; group++)
		for (size_t row = 0; row < all.n_rows; row++)
			differences |= line_at(zeros, group)[row] ^ middle;
	matrix->quantization.asymmetric = differences != 0;
	buffers_free(&buffers);
	return r;
}

/* The formats that have these parts do not stack, so there is one matrix. */
static int read_input_parts(struct layer_block *block, const struct match *match, struct matrix *matrix,
			    struct error *err)
{
	const struct format *format = match->scheme->format;
	float *smoothing = NULL;
	int r = 0;

	if (find_part(block, match->weight, format->group_index))
		r = read_input_order(block, match, &matrix->quantization, err);
	else if (match->scheme->shuffled)
		r = block_missing(block, weight_part(match->weight->name.text, format->group_index).text, err);
	if (r == 0 && find_part(block, match->weight, format->smoothing))
		r = block_read_floats(block, weight_part(match->weight->name.text, format->smoothing).text,
				      SHAPE(match->weight->cols), &smoothing, err);
	matrix->quantization.input_scale = smoothing;
	return r;
}

static int bind_quantized(struct layer_block *block, const struct match *match, struct matrix *matrices,
			  struct error *err)
{
	const struct weight *weight = match->weight;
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
	block->uses_scheme[scheme - block->config->schemes.items] = true;
	block_take(block, match->codes);
	block_take(block, match->scales);
	block_take(block, match->zeros);
	block_take(block, find_part(block, weight, scheme->format->redundant));

	int r = scheme->format->outer_scale ? read_outer_scale(block, match, matrices, err) : 0;
	if (r == 0)
		r = read_rounding(block, match, matrices, err);
	if (r == 0)
		r = read_input_parts(block, match, matrices, err);
	if (r == 0 && match->zeros && block->mode != LAYER_HEADERS_ONLY)
		r = drop_idle_zeros(match, matrices, err);
	return r;
}

int bind_weight(struct layer_block *block, const struct weight *weight, struct matrix *ret, struct error *err)
{
	const struct tensor *tensor = block_find(block, weight->name.text);
	struct weight_extent extent = weight_values(weight, NULL);
	struct match match;

	if (!tensor || (!tensor->gguf_type && !dtype_is_float(tensor->dtype))) {
		int r = find_match(block, weight, &match, err);

		return match.scheme && r == 0 ? bind_quantized(block, &match, ret, err) : r;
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
