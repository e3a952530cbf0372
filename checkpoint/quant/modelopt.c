/* ModelOpt's config, which has one algorithm for the model or one for each module. */
#include "checkpoint/quant/method.h"

static void read_algorithm(struct declaration *declaration, const struct json_reader *from)
{
	static const struct {
		const char *name;
		struct scheme scheme;
	} algorithms[] = {
		{ "FP8", { &format_fp8, .rounding = ROUNDING_E4M3_STATIC } },
		{ "FP8_PB_WO", { &format_fp8, FP8_GROUP, FP8_GROUP } },
		{ "FP8_PER_CHANNEL_PER_TOKEN", { &format_fp8, 1, .rounding = ROUNDING_E4M3_DYNAMIC } },
		{ "MXFP4", { &format_modelopt_mxfp4, 1, MX_GROUP, .other_rounding = true } },
		{ "MXFP8", { &format_fp8, 1, MX_GROUP, .other_rounding = true } },
		{ "NVFP4", { &format_modelopt_nvfp4, 1, NVFP4_GROUP, .rounding = ROUNDING_NVFP4, NVFP4_GROUP } },
		{ "NVFP4_AWQ", { &format_modelopt_nvfp4, 1, NVFP4_GROUP, .rounding = ROUNDING_NVFP4, NVFP4_GROUP } },
		{ "W4A16_AWQ", { &format_modelopt_int4, 1, 128 } },
		{ "W4A16_MXFP4", { &format_modelopt_mxfp4, 1, MX_GROUP } },
		{ "W4A16_NVFP4", { &format_modelopt_nvfp4, 1, NVFP4_GROUP } },
		{ "W4A8_AWQ", { &format_modelopt_int4, 1, 128, .rounding = ROUNDING_E4M3_STATIC } },
		{ "W4A8_MXFP4_FP8", { &format_modelopt_mxfp4, 1, MX_GROUP, .other_rounding = true } },
		{ "W4A8_NVFP4_FP8", { &format_modelopt_nvfp4, 1, MX_GROUP, .other_rounding = true } },
		{ "W8A16", { &format_int8, 1 } },
		{ "W8A8_SQ_PER_CHANNEL", { &format_int8, 1, .other_rounding = true } },
	};
	const struct json_reader *reader = &declaration->keys;
	struct scheme *scheme = &declaration->scheme;

	declaration_start(declaration, from);
	*scheme = algorithms[KEY_ROW(reader, "quant_algo", algorithms, -1)].scheme;
	if (scheme->group && key_value(reader, "group_size"))
		scheme->group = read_group(reader, 0);
	if (scheme->block_rows > 1) /* the blocks are square */
		scheme->block_rows = scheme->group;
	if (key_boolean_or(reader, "has_zero_point", false))
		refuse_value(reader, -ENOTSUP, "has_zero_point", "ModelOpt's zero points are not served");
}

void read_modelopt(const struct json_reader *config, const struct json_reader *outer, struct schemes *schemes)
{
	const struct json_reader reader =
		key_value(outer, "quantization") ? json_reader_enter(outer, "quantization") : *outer;
	const struct json_reader layers = json_reader_enter(&reader, "quantized_layers");
	struct declaration declaration;

	if (key_present(&reader, "quant_algo") && !key_value(&reader, "quant_algo"))
		return; /* only the KV cache is quantized */
	schemes->has_modelopt = true;
	if (!key_holds(&reader, "quant_algo", "MIXED_PRECISION")) {
		read_algorithm(&declaration, &reader);
		declare_default(schemes, &declaration);
		return;
	}
	if (!has_members(layers.json)) {
		refuse_value(&reader, -EINVAL, "quantized_layers", "must name the quantized modules");
		return;
	}
	json_object_object_foreach (layers.json, name, value) {
		const struct json_reader layer = json_reader_enter(&layers, name);

		if (value) {
			read_algorithm(&declaration, &layer);
			declare_for_name(schemes, &declaration, name);
		}
	}
}
