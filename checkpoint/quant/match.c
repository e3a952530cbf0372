#include "checkpoint/quant/match.h"

#include "common/util.h"

/* ---- Parts ---- */

/* Exporters differ in how they name the parts of a bare parameter: "experts.up_weight_scale", "experts.up_scale" or
 * "experts.up.weight_scale". */
struct tensor_name match_part_name(const struct layer_block *block, const struct match *match, const char *part)
{
	const char *weight = match->weight.name.text, *brief = strncmp(part, "weight_", 7) == 0 ? part + 7 : part;
	const struct tensor_name usual = weight_part(weight, part);

	if (!match->weight.stacked || block_find(block, usual.text))
		return usual;

	const struct tensor_name others[] = { weight_part(weight, brief), tensor_name("%s.%s", weight, part) };
	for (size_t i = 0; i < ARRAY_SIZE(others); i++)
		if (block_find(block, others[i].text))
			return others[i];
	return usual;
}

const struct tensor *match_part(const struct layer_block *block, const struct match *match, const char *part)
{
	return part ? block_find(block, match_part_name(block, match, part).text) : NULL;
}

/* Returns the first of the parts that exists, or else NULL. */
static const char *choose_part(const struct layer_block *block, const struct match *match, const char *const *parts,
			       size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (match_part(block, match, parts[i]))
			return parts[i];
	return NULL;
}

const char *match_input_scale(const struct layer_block *block, const struct match *match)
{
	const struct format *format = match->scheme->format;

	return choose_part(block, match, format->activation_scales, ARRAY_SIZE(format->activation_scales));
}

/* ---- One scheme ---- */

static int check_scale_type(struct match *match, struct error *err)
{
	static const struct {
		const char *name;
		enum scale_type type;
		bool usual; /* allowed where the format names no type */
	} types[] = {
		{ "F32", SCALE_F32, true },	 { "F16", SCALE_F16, true }, { "BF16", SCALE_BF16, true },
		{ "F8_E8M0", SCALE_E8M0, true }, { "F8_E4M3", SCALE_E4M3 },  { "U8", SCALE_E8M0, true },
	};
	const char *wanted = match->scheme->format->scale_type, *found = match->scales->type;
	bool allowed[SCALE_E8M0 + 1] = { false }; /* A type is allowed under either of its names. */

	for (size_t i = 0; i < ARRAY_SIZE(types); i++)
		allowed[types[i].type] |= wanted ? strcmp(wanted, types[i].name) == 0 : types[i].usual;
	for (size_t i = 0; i < ARRAY_SIZE(types); i++) {
		match->scale_type = types[i].type;
		if (strcmp(found, types[i].name) == 0 && allowed[types[i].type])
			return 0;
	}
	return tensor_refuse(match->scales, -ENOTSUP, err, "is %s, but must be %s", found,
			     wanted ? wanted : "F32, F16, BF16 or F8_E8M0");
}

static int match_scales(const struct layer_block *block, struct match *match, struct error *err)
{
	const struct format *format = match->scheme->format;
	struct weight_extent extent = weight_scales(&match->weight, match->scheme);

	match->scales = match_part(block, match, choose_part(block, match, format->scales, ARRAY_SIZE(format->scales)));
	if (!match->scales)
		return tensor_refuse(match->codes, -ENOENT, err, "is quantized, but its scales (%s) are missing",
				     match_part_name(block, match, format->scales[0]).text);
	bool one_for_all = extent.rows * extent.cols == 1 && shape_elements(&match->scales->shape) == 1;
	int r = one_for_all ? 0 : tensor_check_extent(match->scales, extent.shape, err);
	return r < 0 ? r : check_scale_type(match, err);
}

static int match_zeros(const struct layer_block *block, struct match *match, struct error *err)
{
	struct tensor_name name = match_part_name(block, match, match->scheme->format->zeros);

	match->zeros = block_find(block, name.text);
	if (!match->zeros)
		return block_missing(block, name.text, err);
	if (match->zeros->dtype != DTYPE_I32)
		return tensor_refuse(match->zeros, -ENOTSUP, err, "is %s, but must be I32", match->zeros->type);
	return tensor_check_shape(match->zeros, weight_zeros(&match->weight, match->scheme).shape, err);
}

/* Gives the weight the size that its codes have under the scheme, less any padding that the format records. */
static int measure(struct layer_block *block, struct match *match, struct error *err)
{
	const struct format *format = match->scheme->format;
	const struct tensor_shape *shape = &match->codes->shape;
	const uint64_t fields = tensor_type_size(format->code_type) * 8 / coding_bits(format->coding);
	uint64_t rows = shape->dims[format->transposed] * (format->across_rows ? fields : 1);
	uint64_t cols = shape->dims[!format->transposed] * (format->across_rows ? 1 : fields);
	int32_t *recorded;

	if (match_part(block, match, format->shape)) {
		int r = block_read_integers(block, match_part_name(block, match, format->shape).text, SHAPE(2),
					    &recorded, err);
		if (r < 0)
			return r;
		rows = (uint32_t)recorded[0];
		cols = (uint32_t)recorded[1];
	}
	if (shape->rank != 2 || rows == 0 || rows > INT32_MAX || cols == 0 || cols > CONFIG_MAX_DIMENSION)
		return tensor_refuse(match->codes, -ENOTSUP, err,
				     "has shape %s, which is not that of a quantized matrix", shape_show(shape).text);
	match->weight.rows = (uint32_t)rows;
	match->weight.cols = (uint32_t)cols;
	return 0;
}

/* Returns 0 if the codes are not this scheme's, and 1 if everything fits it. */
static int try_scheme(struct layer_block *block, struct match *match, struct error *err)
{
	const struct format *format = match->scheme->format;

	match->codes = match_part(block, match, format->codes);
	if (!match->codes || strcmp(match->codes->type, format->code_type) != 0)
		return 0;

	int r = match->weight.rows ? 0 : measure(block, match, err);
	if (r == 0)
		r = tensor_check_shape(match->codes, weight_values(&match->weight, match->scheme).shape, err);
	if (r == 0)
		r = match_scales(block, match, err);
	if (r == 0 && match->scheme->has_zeros)
		r = match_zeros(block, match, err);
	return r < 0 ? r : 1;
}

/* ---- The choice among schemes ---- */

static struct named_scheme find_named(const struct layer_block *block, const struct weight *weight)
{
	struct tensor_name module = tensor_name("%s%s", block->prefix.text, weight->name.text);
	char *last = strrchr(module.text, '.');

	if (last && strcmp(last, ".weight") == 0)
		*last = '\0';
	return schemes_lookup(block->schemes, module.text);
}

/* Of two schemes that fit, the better one accounts for the zeros. Failing that it is the one that names the module,
 * the one that accounts for the activations' scale, or the config's default, in that order. */
static int merit(const struct layer_block *block, const struct match *match, const struct scheme *named)
{
	const struct scheme *scheme = match->scheme;
	const bool has_zeros = match_part(block, match, scheme->format->zeros) != NULL;
	const bool has_input_scale = match_input_scale(block, match) != NULL;

	return (has_zeros == scheme->has_zeros) << 3 | (scheme == named) << 2 |
	       (has_input_scale == scheme_has_input_scale(scheme)) << 1 |
	       block->schemes->is_default[scheme - block->schemes->items];
}

static bool mean_the_same(const struct layer_block *block, const struct match *left, const struct match *right)
{
	const struct scheme *a = left->scheme, *b = right->scheme;
	const struct weight *weight = &left->weight;
	const bool one_block = weight_scales(weight, a).rows == 1 && weight_scales(weight, b).rows == 1;

	if (a->format != b->format || (a->block_rows != b->block_rows && !one_block) || a->has_zeros != b->has_zeros ||
	    a->zero_offset != b->zero_offset || weight_group(weight, a) != weight_group(weight, b))
		return false;
	return block->mode != LAYER_QUANTIZED_ACTIVATIONS || weight->as_floats ||
	       (a->rounding == b->rounding && a->rounding_group == b->rounding_group &&
		a->power_of_two == b->power_of_two && a->other_rounding == b->other_rounding);
}

static int choose(const struct layer_block *block, const struct match *fits, size_t count, struct match *ret,
		  struct error *err)
{
	const struct scheme *named = find_named(block, &fits->weight).scheme;
	bool ambiguous = false;
	int best = -1;

	for (const struct match *match = fits; match < fits + count; match++) {
		const int own = merit(block, match, named);

		if (own < best)
			continue;
		ambiguous = own == best && (ambiguous || !mean_the_same(block, ret, match));
		best = own;
		*ret = *match;
	}
	if (ambiguous)
		return tensor_refuse(ret->codes, -ENOTSUP, err,
				     "fits two of the schemes in " CONFIG_FILE ", and neither names it");
	return 0;
}

static int refuse_unserved(const struct tensor *part, const char *reason, struct error *err)
{
	return tensor_refuse(part, -ENOTSUP, err, "is quantized in a way that is not served: %s", reason);
}

/* `misfit` is the code of an error that says how the tensors differ from a scheme, or 0 if they resemble none. */
static int explain_no_fit(const struct layer_block *block, const struct weight *weight, int misfit, struct error *err)
{
	const struct schemes *schemes = block->schemes;
	const struct tensor *part = block_find_part(block, weight->name.text);

	if (!part)
		return block_missing(block, weight->name.text, err);
	if (schemes->unserved.code < 0 && (schemes->default_unserved || !misfit) && !find_named(block, weight).scheme)
		return refuse_unserved(part, schemes->unserved.message, err);
	if (misfit)
		return misfit;
	return tensor_refuse(part, -ENOTSUP, err, "is %s, but " CONFIG_FILE " declares no quantization that has it so",
			     part->type);
}

/* A config's patterns are for the names that modules have in memory, which need not be those on disk. So the tensors
 * come first, and the patterns decide only what those leave open. */
int match_find(struct layer_block *block, const struct weight *weight, struct match *ret, struct error *err)
{
	const struct schemes *schemes = block->schemes;
	const char *unserved = schemes->named_unserved ? find_named(block, weight).unserved : NULL;
	struct match fits[MAX_SCHEMES];
	size_t count = 0;
	int misfit = 0;

	if (unserved && block_find_part(block, weight->name.text))
		return refuse_unserved(block_find_part(block, weight->name.text), unserved, err);
	for (size_t i = 0; i < schemes->count; i++) {
		fits[count] = (struct match){ *weight, &schemes->items[i] };

		const int r = try_scheme(block, &fits[count], misfit ? NULL : err);
		misfit = misfit ? misfit : MIN(r, 0);
		count += r > 0;
	}
	if (count == 0)
		return explain_no_fit(block, weight, misfit, err);
	*ret = fits[0];
	return count == 1 ? 0 : choose(block, fits, count, ret, err);
}
