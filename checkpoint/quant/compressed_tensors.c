/* The config of compressed-tensors, which llm-compressor writes. It has a scheme for each of its config_groups. */
#include <ctype.h>

#include "checkpoint/quant/method.h"

static const struct format *read_compression(const struct json_reader *holder, const struct json_reader *weights)
{
	static const char *const types[] = { "int", "float" };
	static const struct {
		const char *name;
		const struct format *formats[2][2]; /* by type, and by 4 or 8 bits */
	} compressions[] = {
		{ "float-quantized", { [1][1] = &format_fp8 } },
		{ "int-quantized", { { &format_int8, &format_int8 } } },
		{ "naive-quantized", { { &format_int8, &format_int8 }, { NULL, &format_fp8 } } },
		{ "pack-quantized", { { &format_packed_int4, &format_packed_int8 } } },
		{ "nvfp4-pack-quantized", { [1][0] = &format_packed_nvfp4 } },
		{ "mxfp4-pack-quantized", { [1][0] = &format_packed_mxfp4 } },
		{ "mxfp8-quantized", { [1][1] = &format_fp8 } },
		{ "mixed-precision",
		  { { &format_packed_int4, &format_packed_int8 }, { &format_packed_nvfp4, &format_fp8 } } },
	};
	int compression = KEY_ROW(holder, "format", compressions, -1), type = KEY_WORD(weights, "type", types, 0);
	const struct format *format = compressions[compression].formats[type][read_wide(weights, "num_bits")];

	if (!format)
		refuse_value(weights, -ENOTSUP, "num_bits", "%s holds no such %s", compressions[compression].name,
			     types[type]);
	return format ? format : &format_fp8;
}

static void read_strategy(const struct json_reader *weights, struct scheme *scheme)
{
	enum {
		TENSOR,
		CHANNEL,
		GROUP,
		TENSOR_GROUP,
		BLOCK
	};
	static const char *const names[] = { "tensor", "channel", "group", "tensor_group", "block" };
	const int implied = key_value(weights, "group_size") ? GROUP : TENSOR;
	const int strategy = key_value(weights, "strategy") ? KEY_WORD(weights, "strategy", names, -1) : implied;

	scheme->block_rows = strategy != TENSOR;
	if (strategy == GROUP || strategy == TENSOR_GROUP)
		scheme->group = read_group(weights, 0);
	if (strategy == BLOCK)
		read_block(weights, "block_structure", scheme);

	scheme->shuffled = scheme->format->group_index && scheme->group &&
			   (key_holds(weights, "actorder", "group") || key_holds(weights, "actorder", "dynamic"));
	scheme->has_zeros = !key_boolean_or(weights, "symmetric", true);
	if (scheme->has_zeros && (!scheme->format->zeros || scheme->block_rows != 1))
		refuse_value(weights, -ENOTSUP, "symmetric",
			     "zero points are served only for pack-quantized channels and groups");
}

static void read_input_activations(const struct json_reader *input, struct scheme *scheme)
{
	int bits = json_object_get_int(key_value(input, "num_bits"));
	int group = json_object_get_int(key_value(input, "group_size"));
	bool dynamic = json_object_get_boolean(key_value(input, "dynamic"));
	bool symmetric_float = key_holds(input, "type", "float") && key_boolean_or(input, "symmetric", true);
	bool fp8 = symmetric_float && bits == 8;

	if (fp8 && !dynamic && key_holds(input, "strategy", "tensor")) {
		scheme->rounding = ROUNDING_E4M3_STATIC;
	} else if (fp8 && dynamic && key_holds(input, "strategy", "token")) {
		scheme->rounding = ROUNDING_E4M3_DYNAMIC;
	} else if (fp8 && dynamic && key_holds(input, "strategy", "group") && group == FP8_GROUP) {
		scheme->rounding = ROUNDING_E4M3_DYNAMIC;
		scheme->rounding_group = FP8_GROUP;
	} else if (symmetric_float && bits == 4 && key_holds(input, "strategy", "tensor_group") &&
		   group == NVFP4_GROUP) {
		scheme->rounding = ROUNDING_NVFP4;
		scheme->rounding_group = NVFP4_GROUP;
	} else { /* a back end's own rounding to INT8 is finer than any dynamic one */
		scheme->other_rounding = input->json && !(key_holds(input, "type", "int") && bits == 8 && dynamic);
	}
}

/* A target is a regular expression after "re:", the name of a class, or that of a module. */
static void declare_targets(json_object *targets, const struct declaration *declaration, struct schemes *schemes)
{
	if (json_length(targets) == 0)
		declare_default(schemes, declaration);
	for (size_t i = 0; i < json_length(targets); i++) {
		const char *target = json_text(json_object_array_get_idx(targets, i));

		if (strncmp(target, "re:", 3) == 0)
			declare_for_pattern(schemes, declaration, target + 3, true);
		else if (isupper((unsigned char)*target))
			declare_default(schemes, declaration);
		else
			declare_for_name(schemes, declaration, target);
	}
}

static void read_config_group(struct json_reader top, const struct json_reader *group, struct schemes *schemes)
{
	struct declaration declaration;

	declaration_start(&declaration, group);
	top.err = declaration.keys.err;

	const struct json_reader weights = json_reader_enter(&declaration.keys, "weights");
	const struct json_reader input = json_reader_enter(&declaration.keys, "input_activations");
	const struct json_reader *holder = key_value(group, "format") ? &declaration.keys : &top;

	if (!key_value(group, "weights") || key_holds(holder, "format", "dense"))
		return;
	declaration.scheme.format = read_compression(holder, &weights);
	read_strategy(&weights, &declaration.scheme);
	read_input_activations(&input, &declaration.scheme);
	declare_targets(key_value(group, "targets"), &declaration, schemes);
}

/* A rotation that is only merged into the weights leaves nothing to do at run time. */
static bool is_merged(json_object *transform)
{
	json_object *places = json_object_object_get(transform, "apply");

	for (size_t i = 0; i < json_length(places); i++) {
		const char *location =
			json_text(json_object_object_get(json_object_array_get_idx(places, i), "location"));

		if (strcmp(location, "weight_input") != 0 && strcmp(location, "weight_output") != 0)
			return false;
	}
	return json_length(places) > 0;
}

static void check_transforms(const struct json_reader *reader)
{
	json_object *config = key_value(reader, "transform_config");
	json_object *transforms = json_object_object_get(config, "config_groups");
	bool merged = !has_members(config) || has_members(transforms);

	if (has_members(transforms)) {
		json_object_object_foreach (transforms, name, transform)
			merged &= name && is_merged(transform);
	}
	if (!merged)
		refuse_value(reader, -ENOTSUP, "transform_config",
			     "rotations are not served unless they are merged into the weights");
}

void read_compressed_tensors(const struct json_reader *config, const struct json_reader *reader,
			     struct schemes *schemes)
{
	struct json_reader groups = json_reader_enter(reader, "config_groups"),
			   sparsity = json_reader_enter(reader, "sparsity_config");

	key_require(&sparsity, "format", "dense");
	check_transforms(reader);
	if (!groups.json)
		return;
	json_object_object_foreach (groups.json, name, value) {
		struct json_reader group = json_reader_enter(&groups, name);

		if (value)
			read_config_group(*reader, &group, schemes);
	}
}
