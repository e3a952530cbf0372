/* Chooses the reader of a quantization_config, and reads the methods that have only one scheme. */
#include "checkpoint/quant/scheme.h"

#include "checkpoint/quant/method.h"
#include "common/util.h"

/* An FP8 model may have experts of 4 bits. Returns their format, or else NULL. */
static const struct format *read_expert_format(const struct json_reader *config, const struct json_reader *reader)
{
	static const struct {
		const char *name;
		const struct format *format;
	} types[] = { { "fp8" }, { "fp4", &format_deepseek_fp4 }, { "mxfp4", &format_modelopt_mxfp4 } };
	const char *key = key_holds(reader, "store_dtype", "mxfp4") ? "store_dtype" : "expert_dtype";
	const struct json_reader *holder = key_value(reader, key) ? reader : config;

	return key_value(holder, key) ? types[KEY_ROW(holder, key, types, 0)].format : NULL;
}

static void read_fp8(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	struct declaration declaration;
	struct scheme *scheme = &declaration.scheme;

	declaration_start(&declaration, reader);
	*scheme = (struct scheme){ &format_fp8 };
	if (strstr(json_text(key_value(reader, "fmt")), "e5m2")) /* E4M3 has many spellings. */
		refuse_value(&declaration.keys, -ENOTSUP, "fmt", "is served only as e4m3");
	if (key_value(reader, "weight_block_size"))
		read_block(&declaration.keys, "weight_block_size", scheme);
	read_fp8_activations(reader, scheme);
	declare_default(schemes, &declaration);

	scheme->format = read_expert_format(config, reader);
	if (scheme->format) {
		scheme->block_rows = 1;
		scheme->group = MX_GROUP;
		scheme->other_rounding |= scheme->rounding == ROUNDING_E4M3_STATIC;
		declare_default(schemes, &declaration);
	}
	if (key_value(reader, "quant_algo")) /* ModelOpt has quantized a part of an FP8 model again */
		read_modelopt(config, reader, schemes);
}

static void read_mxfp4(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	declare_default(schemes,
			&(struct declaration){ .scheme = { &format_gpt_oss_mxfp4, 1, MX_GROUP }, .err = reader->err });
}

static void read_mxfp8(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	declare_default(schemes, &(struct declaration){ .scheme = { &format_fp8, 1, MX_GROUP, .other_rounding = true },
							.err = reader->err });
}

/* Whether the config may leave some modules out of its default scheme. */
static bool has_exceptions(const struct json_reader *reader)
{
	static const char *const keys[] = { "dynamic",
					    "exclude_modules",
					    "extra_config",
					    "ignore",
					    "ignored_layers",
					    "modules_in_block_to_quantize",
					    "modules_to_not_convert" };

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++)
		if (json_length(key_value(reader, keys[i])) || has_members(key_value(reader, keys[i])))
			return true;
	return false;
}

/* Any other unserved scheme is refused only once a matrix turns out to use it. */
static void check_some_is_served(const struct json_reader *reader, const struct schemes *schemes)
{
	if (reader->err->code == 0 && schemes->default_unserved && schemes->count == 0 && !has_exceptions(reader))
		*reader->err = schemes->unserved;
}

void schemes_read_modelopt(const struct json_reader *file, struct schemes *schemes)
{
	const struct json_reader reader =
		key_value(file, "quantization") ? json_reader_enter(file, "quantization") : *file;

	read_modelopt(file, &reader, schemes);
	check_some_is_served(&reader, schemes);
}

/* AutoGPTQ's own file did not name the method at first. */
static bool is_unnamed_gptq(const struct json_reader *reader)
{
	return !key_present(reader, "quant_method") && key_present(reader, "bits") && key_present(reader, "desc_act");
}

static bool is_mlx(const struct json_reader *reader)
{
	return !key_present(reader, "quant_method") && key_present(reader, "bits") &&
	       key_present(reader, "group_size") && !is_unnamed_gptq(reader);
}

static method_reader *find_method(const struct json_reader *reader)
{
	static const struct {
		const char *name;
		method_reader *read;
	} methods[] = {
		{ "auto-round", read_auto_round },
		{ "auto_round", read_auto_round },
		{ "awq", read_awq },
		{ "compressed-tensors", read_compressed_tensors },
		{ "fp8", read_fp8 },
		{ "gptq", read_gptq },
		{ "intel/auto-round", read_auto_round },
		{ "mxfp4", read_mxfp4 },
		{ "mxfp8", read_mxfp8 },
	};
	const char *name = json_text(key_value(reader, "quant_method"));

	if (is_unnamed_gptq(reader))
		return read_gptq;
	if (key_holds(reader, "quant_method", "fp8") &&
	    (key_value(reader, "weight_scale_semantics") || key_value(reader, "weight_scale_method")))
		return read_gptqmodel_fp8; /* Its tensors have the usual names, and another meaning. */
	for (size_t i = 0; i < ARRAY_SIZE(methods); i++)
		if (key_holds(reader, "quant_method", methods[i].name))
			return methods[i].read;
	if (*name ? strncmp(name, "modelopt", strlen("modelopt")) == 0
		  : key_present(reader, "quant_algo") || key_present(reader, "quantization"))
		return read_modelopt;
	if (!*name && (key_present(reader, "load_in_4bit") || key_present(reader, "load_in_8bit")))
		refuse(reader, -ENOTSUP,
		       "load_in_4bit and load_in_8bit mark the format of bitsandbytes, which is not "
		       "served; " OTHER_FORMAT_ADVICE);
	refuse_value(reader, -ENOTSUP, "quant_method", "that format is not served; " OTHER_FORMAT_ADVICE);
	return NULL;
}

static void read_method(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	method_reader *read = find_method(reader);

	schemes->has_method = true;
	if (read)
		read(config, reader, schemes);
	check_some_is_served(reader, schemes);
}

void schemes_read_file(const struct json_reader *file, struct schemes *schemes)
{
	read_method(file, file, schemes);
}

void schemes_read(const struct json_reader *top, const struct json_reader *text, struct schemes *schemes)
{
	const char *key = "quantization_config";

	/* compressed-tensors had a key of its own at first. */
	if (!key_value(top, key) && json_object_object_get(key_value(top, "compression_config"), "config_groups"))
		key = "compression_config";

	const struct json_reader *config = key_value(top, key) ? top : text;
	const struct json_reader reader = json_reader_enter(config, key);

	if (is_mlx(&reader) || is_mlx(&(struct json_reader){ key_value(top, "quantization") }))
		refuse(top, -ENOTSUP,
		       "the weights are quantized in MLX's format, which is not served; " OTHER_FORMAT_ADVICE);
	if (has_members(reader.json))
		read_method(key_value(config, "expert_dtype") ? config : text, &reader, schemes);
}
