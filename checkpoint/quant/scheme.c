#include "checkpoint/quant/scheme.h"

#include <strings.h>

#include "common/util.h"

#define MAX_GROUP (1 << 20)
#define GROUP_UNIT 16 /* see struct quantization */
#define FP8_GROUP 128
#define MXFP4_GROUP 32
#define NVFP4_GROUP 16

static bool same(const struct scheme *a, const struct scheme *b)
{
	return a->format == b->format && a->block_rows == b->block_rows && a->group == b->group &&
	       a->has_zeros == b->has_zeros && a->shuffled == b->shuffled && a->rounding == b->rounding &&
	       a->rounding_group == b->rounding_group && a->other_rounding == b->other_rounding;
}

static void add(const struct json_reader *reader, struct schemes *schemes, struct scheme scheme)
{
	for (size_t i = 0; i < schemes->count; i++)
		if (same(&schemes->items[i], &scheme))
			return;
	if (schemes->count < MAX_SCHEMES)
		schemes->items[schemes->count++] = scheme;
	else
		refuse(reader, -E2BIG, "* is one of over %d different schemes", MAX_SCHEMES);
}

static bool holds(const struct json_reader *reader, const char *key, const char *word)
{
	return strcasecmp(json_text(key_value(reader, key)), word) == 0;
}

/* An absent or null key holds the word too. */
static void require(const struct json_reader *reader, const char *key, const char *word)
{
	if (key_value(reader, key) && !holds(reader, key, word))
		refuse_value(reader, -ENOTSUP, key, "is served only as %s", word);
}

static uint32_t read_group(const struct json_reader *reader, uint32_t fallback)
{
	if (json_is_integer_in(key_value(reader, "group_size"), -1, -1))
		return 0;

	uint32_t group = key_integer_or(reader, "group_size", 1, MAX_GROUP, fallback);
	if (group % GROUP_UNIT != 0)
		refuse_value(reader, -ENOTSUP, "group_size", "must be -1 or a multiple of %d", GROUP_UNIT);
	return group;
}

static void read_block(const struct json_reader *reader, const char *key, struct scheme *scheme)
{
	json_object *block = key_value(reader, key);
	json_object *rows = json_length(block) == 2 ? json_object_array_get_idx(block, 0) : NULL;
	json_object *cols = rows ? json_object_array_get_idx(block, 1) : NULL;

	if (!json_is_integer_in(rows, 1, MAX_GROUP) || !json_is_integer_in(cols, 1, MAX_GROUP) ||
	    json_object_get_int(cols) % GROUP_UNIT != 0) {
		refuse_value(reader, -ENOTSUP, key, "must be [rows, columns], with a multiple of %d columns",
			     GROUP_UNIT);
		return;
	}
	scheme->block_rows = json_object_get_int(rows);
	scheme->group = json_object_get_int(cols);
}

/* Whether the key says 8 bits, and not 4. */
static bool read_wide(const struct json_reader *reader, const char *key)
{
	uint32_t bits = key_integer(reader, key, 1, 64);

	if (bits != 4 && bits != 8)
		refuse_value(reader, -ENOTSUP, key, "is served only as 4 or 8");
	return bits == 8;
}

/* ---- The methods of transformers ---- */

static void read_fp8(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	static const char *const activations[] = { "dynamic", "static" }, *const experts[] = { "fp8", "fp4" };
	struct scheme scheme = { &format_fp8, .rounding = ROUNDING_E4M3_DYNAMIC };

	require(reader, "fmt", "e4m3");
	if (key_value(reader, "weight_block_size"))
		read_block(reader, "weight_block_size", &scheme);
	if (KEY_WORD(reader, "activation_scheme", activations, 0) == 1)
		scheme.rounding = ROUNDING_E4M3_STATIC;
	else
		scheme.rounding_group = scheme.group;
	scheme.other_rounding = scheme.rounding_group && scheme.rounding_group != FP8_GROUP;
	add(reader, schemes, scheme);

	const struct json_reader *holder = key_value(reader, "expert_dtype") ? reader : config;
	if (key_value(holder, "expert_dtype") && KEY_WORD(holder, "expert_dtype", experts, 0) == 1) {
		scheme.format = &format_deepseek_fp4;
		scheme.block_rows = 1;
		scheme.group = MXFP4_GROUP;
		scheme.other_rounding |= scheme.rounding == ROUNDING_E4M3_STATIC;
		add(reader, schemes, scheme);
	}
}

static void read_mxfp4(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	add(reader, schemes, (struct scheme){ &format_gpt_oss_mxfp4, 1, MXFP4_GROUP });
}

static void read_gptq(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	static const char *const versions[] = { "gptq", "gptq_v2" };
	const char *key = key_value(reader, "checkpoint_format") ? "checkpoint_format" : "format";
	struct scheme scheme = { read_wide(reader, "bits") ? &format_gptq8 : &format_gptq4, 1, .has_zeros = true };

	scheme.group = read_group(reader, 128);
	scheme.shuffled = key_boolean_or(reader, "desc_act", false);
	scheme.zero_offset = !key_value(reader, key) || KEY_WORD(reader, key, versions, 0) == 0;
	require(reader, "pack_dtype", "int32");
	if (key_boolean_or(reader, "is_marlin_format", false))
		refuse_value(reader, -ENOTSUP, "is_marlin_format", "only GPTQ's own layout is served");
	add(reader, schemes, scheme);
}

static void read_awq(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	if (key_integer_or(reader, "bits", 1, 64, 4) != 4)
		refuse_value(reader, -ENOTSUP, "bits", "is served only as 4");
	require(reader, "version", "gemm");
	require(reader, "format", "gemm");
	add(reader, schemes, (struct scheme){ &format_awq, 1, read_group(reader, 128), .has_zeros = true });
}

/* ---- compressed-tensors ---- */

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
	int strategy = KEY_WORD(weights, "strategy", names, -1);

	scheme->block_rows = strategy != TENSOR;
	if (strategy == GROUP || strategy == TENSOR_GROUP)
		scheme->group = read_group(weights, 0);
	if (strategy == BLOCK)
		read_block(weights, "block_structure", scheme);

	scheme->shuffled = scheme->format->group_index && scheme->group &&
			   (holds(weights, "actorder", "group") || holds(weights, "actorder", "dynamic"));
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
	bool is_float = holds(input, "type", "float"), fp8 = is_float && bits == 8;

	if (fp8 && !dynamic && holds(input, "strategy", "tensor")) {
		scheme->rounding = ROUNDING_E4M3_STATIC;
	} else if (fp8 && dynamic && holds(input, "strategy", "token")) {
		scheme->rounding = ROUNDING_E4M3_DYNAMIC;
	} else if (fp8 && dynamic && holds(input, "strategy", "group") && group == FP8_GROUP) {
		scheme->rounding = ROUNDING_E4M3_DYNAMIC;
		scheme->rounding_group = FP8_GROUP;
	} else if (is_float && bits == 4 && holds(input, "strategy", "tensor_group") && group == NVFP4_GROUP) {
		scheme->rounding = ROUNDING_NVFP4;
		scheme->rounding_group = NVFP4_GROUP;
	} else { /* a back end's own rounding to INT8 is finer than any dynamic one */
		scheme->other_rounding = input->json && !(holds(input, "type", "int") && bits == 8 && dynamic);
	}
}

static void read_config_group(const struct json_reader *top, const struct json_reader *group, struct schemes *schemes)
{
	struct json_reader weights = json_reader_enter(group, "weights"),
			   input = json_reader_enter(group, "input_activations");

	if (!weights.json)
		return;

	struct scheme scheme = { read_compression(key_value(group, "format") ? group : top, &weights) };
	read_strategy(&weights, &scheme);
	read_input_activations(&input, &scheme);
	add(group, schemes, scheme);
}

static bool has_members(json_object *object)
{
	return json_object_is_type(object, json_type_object) && json_object_object_length(object) > 0;
}

static void read_compressed_tensors(const struct json_reader *config, const struct json_reader *reader,
				    struct schemes *schemes)
{
	struct json_reader groups = json_reader_enter(reader, "config_groups"),
			   sparsity = json_reader_enter(reader, "sparsity_config");

	require(&sparsity, "format", "dense");
	if (has_members(key_value(reader, "transform_config")))
		refuse_value(reader, -ENOTSUP, "transform_config", "rotations are not served");
	if (!has_members(groups.json) || holds(reader, "format", "dense"))
		return;
	json_object_object_foreach (groups.json, name, value) {
		struct json_reader group = json_reader_enter(&groups, name);

		if (value)
			read_config_group(reader, &group, schemes);
	}
}

/* ---- ModelOpt ---- */

static void read_algorithm(const struct json_reader *reader, struct schemes *schemes)
{
	static const struct {
		const char *name;
		struct scheme scheme;
	} algorithms[] = {
		{ "FP8", { &format_fp8, .rounding = ROUNDING_E4M3_STATIC } },
		{ "FP8_PER_CHANNEL_PER_TOKEN", { &format_fp8, 1, .rounding = ROUNDING_E4M3_DYNAMIC } },
		{ "NVFP4", { &format_modelopt_nvfp4, 1, NVFP4_GROUP, .rounding = ROUNDING_NVFP4, NVFP4_GROUP } },
		{ "NVFP4_AWQ", { &format_modelopt_nvfp4, 1, NVFP4_GROUP, .rounding = ROUNDING_NVFP4, NVFP4_GROUP } },
		{ "W4A16_NVFP4", { &format_modelopt_nvfp4, 1, NVFP4_GROUP } },
		{ "W4A16_AWQ", { &format_modelopt_int4, 1, 128 } },
		{ "W4A8_AWQ", { &format_modelopt_int4, 1, 128, .rounding = ROUNDING_E4M3_STATIC } },
	};
	struct scheme scheme = algorithms[KEY_ROW(reader, "quant_algo", algorithms, -1)].scheme;

	if (scheme.group && key_value(reader, "group_size"))
		scheme.group = read_group(reader, 0);
	if (key_boolean_or(reader, "has_zero_point", false))
		refuse_value(reader, -ENOTSUP, "has_zero_point", "ModelOpt's zero points are not served");
	add(reader, schemes, scheme);
}

static void read_modelopt(const struct json_reader *config, const struct json_reader *outer, struct schemes *schemes)
{
	struct json_reader reader =
		key_value(outer, "quantization") ? json_reader_enter(outer, "quantization") : *outer;
	struct json_reader layers = json_reader_enter(&reader, "quantized_layers");

	if (key_present(&reader, "quant_algo") && !key_value(&reader, "quant_algo"))
		return; /* only the KV cache is quantized */
	if (!holds(&reader, "quant_algo", "MIXED_PRECISION")) {
		read_algorithm(&reader, schemes);
		return;
	}
	if (!has_members(layers.json)) {
		refuse_value(&reader, -EINVAL, "quantized_layers", "must name the quantized modules");
		return;
	}
	json_object_object_foreach (layers.json, name, value) {
		struct json_reader layer = json_reader_enter(&layers, name);

		if (value)
			read_algorithm(&layer, schemes);
	}
}

void schemes_read_modelopt(const struct json_reader *file, struct schemes *schemes)
{
	read_modelopt(file, file, schemes);
}

void schemes_read(const struct json_reader *config, struct schemes *schemes)
{
	static const struct {
		const char *name;
		void (*read)(const struct json_reader *config, const struct json_reader *reader,
			     struct schemes *schemes);
	} methods[] = {
		{ "awq", read_awq },	       { "compressed-tensors", read_compressed_tensors },
		{ "fp8", read_fp8 },	       { "gptq", read_gptq },
		{ "modelopt", read_modelopt }, { "mxfp4", read_mxfp4 },
	};
	struct json_reader reader = json_reader_enter(config, "quantization_config");

	if (!key_present(&reader, "quant_method") && key_present(&reader, "quant_algo")) /* an older ModelOpt */
		read_modelopt(config, &reader, schemes);
	else if (reader.json)
		methods[KEY_ROW(&reader, "quant_method", methods, -1)].read(config, &reader, schemes);
}
