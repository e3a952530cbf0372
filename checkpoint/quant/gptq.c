/* The configs of GPTQ, AWQ, GPTQModel's FP8 and AutoRound. Each has keys for the whole model, which an override
 * replaces for some modules. */
#include <stdlib.h>

#include "checkpoint/quant/method.h"
#include "common/util.h"

#define DEFAULT_GROUP 128
#define GPTQMODEL "gptqmodel:"

struct layered_keys {
	struct json_reader base, override;
};

static const struct json_reader *holder(const struct layered_keys *keys, const char *key)
{
	return key_value(&keys->override, key) ? &keys->override : &keys->base;
}

/* Returns false if the modules are not quantized. */
typedef bool scheme_reader(const struct layered_keys *keys, struct scheme *scheme);

/* `override` is NULL for the model's own scheme. */
static bool read_declaration(struct declaration *declaration, const struct json_reader *base,
			     const struct json_reader *override, scheme_reader *read)
{
	declaration_start(declaration, base);

	struct layered_keys keys = { declaration->keys, override ? *override : declaration->keys };
	keys.override.err = keys.base.err;
	return read(&keys, &declaration->scheme);
}

static void declare_base(const struct json_reader *reader, scheme_reader *read, struct schemes *schemes)
{
	struct declaration declaration;

	if (read_declaration(&declaration, reader, NULL, read))
		declare_default(schemes, &declaration);
}

static void refuse_rotation(const struct json_reader *reader, const char *key)
{
	if (has_members(key_value(reader, key)) || json_object_get_boolean(key_value(reader, key)))
		refuse_value(reader, -ENOTSUP, key, "rotations are not served");
}

/* ---- GPTQ and AWQ ---- */

static struct scheme gptq_scheme(const struct layered_keys *keys, uint8_t zero_offset)
{
	return (struct scheme){
		.format = read_wide(holder(keys, "bits"), "bits") ? &format_gptq8 : &format_gptq4,
		.block_rows = 1,
		.group = read_group(holder(keys, "group_size"), DEFAULT_GROUP),
		.has_zeros = true,
		.shuffled = key_boolean_or(holder(keys, "desc_act"), "desc_act", false),
		.zero_offset = zero_offset,
		.symmetric = key_boolean_or(holder(keys, "sym"), "sym", false),
	};
}

static struct scheme awq_scheme(const struct layered_keys *keys)
{
	if (key_integer_or(holder(keys, "bits"), "bits", 1, 64, 4) != 4)
		refuse_value(holder(keys, "bits"), -ENOTSUP, "bits", "is served only as 4");
	return (struct scheme){ &format_awq, 1, read_group(holder(keys, "group_size"), DEFAULT_GROUP),
				.has_zeros = true };
}

/* GPTQModel subtracts from whole words in every version that has been read, which is up to 7.7. */
static bool zeros_borrow(const struct json_reader *reader)
{
	json_object *tools = json_object_object_get(key_value(reader, "meta"), "quantizer");

	for (size_t i = 0; i < MAX(json_length(tools), 1); i++) {
		char *tool = (char *)json_text(json_length(tools) ? json_object_array_get_idx(tools, i) : tools);

		if (strncmp(tool, GPTQMODEL, strlen(GPTQMODEL)) == 0) {
			const unsigned long major = strtoul(tool + strlen(GPTQMODEL), &tool, 10);

			return major < 7 || (major == 7 && *tool == '.' && strtoul(tool + 1, NULL, 10) <= 7);
		}
	}
	return false;
}

static bool read_gptq_scheme(const struct layered_keys *keys, struct scheme *scheme)
{
	static const char *const versions[] = { "gptq", "gptq_v2" };
	const struct json_reader *base = &keys->base;
	const char *key = key_value(base, "checkpoint_format") ? "checkpoint_format" : "format";

	*scheme = gptq_scheme(keys, !key_value(base, key) || KEY_WORD(base, key, versions, 0) == 0);
	scheme->zeros_borrow = zeros_borrow(base);
	key_require(holder(keys, "pack_dtype"), "pack_dtype", "int32");
	if (key_boolean_or(base, "is_marlin_format", false))
		refuse_value(base, -ENOTSUP, "is_marlin_format", "only GPTQ's own layout is served");
	return true;
}

static bool read_awq_scheme(const struct layered_keys *keys, struct scheme *scheme)
{
	*scheme = awq_scheme(keys);
	key_require(&keys->base, "version", "gemm");
	key_require(&keys->base, "format", "gemm");
	return true;
}

static bool read_gptqmodel_fp8_scheme(const struct layered_keys *keys, struct scheme *scheme)
{
	static const char *const methods[] = { "tensor", "row", "block" };
	const char *method = "weight_scale_method", *block = "weight_block_size";

	*scheme = (struct scheme){ &format_gptqmodel_fp8, KEY_WORD(holder(keys, method), method, methods, 1) != 0 };
	if (key_holds(holder(keys, method), method, "block") || key_value(&keys->override, block))
		read_block(holder(keys, block), block, scheme);
	key_require(holder(keys, "weight_scale_semantics"), "weight_scale_semantics", "inverse");
	key_require(holder(keys, "format"), "format", "float8_e4m3fn");
	return true;
}

/* A key of `dynamic` is a regular expression, perhaps after "+:". After "-:" it names modules that are not quantized.
 */
static void read_with_dynamic(const struct json_reader *reader, scheme_reader *read, struct schemes *schemes)
{
	const struct json_reader dynamic = json_reader_enter(reader, "dynamic");
	struct declaration declaration;

	refuse_rotation(reader, "rotation");
	declare_base(reader, read, schemes);
	if (!dynamic.json)
		return;
	json_object_object_foreach (dynamic.json, pattern, value) {
		if (strncmp(pattern, "-:", 2) == 0 || !json_object_is_type(value, json_type_object))
			continue;

		const struct json_reader override = json_reader_enter(&dynamic, pattern);
		read_declaration(&declaration, reader, &override, read);
		declare_for_pattern(schemes, &declaration, pattern + (strncmp(pattern, "+:", 2) == 0 ? 2 : 0), true);
	}
}

void read_gptq(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	read_with_dynamic(reader, read_gptq_scheme, schemes);
}

void read_awq(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	read_with_dynamic(reader, read_awq_scheme, schemes);
}

void read_gptqmodel_fp8(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	read_with_dynamic(reader, read_gptqmodel_fp8_scheme, schemes);
}

/* ---- AutoRound ---- */

enum packing {
	PACKING_GPTQ,
	PACKING_GPTQ_V2,
	PACKING_AWQ,
	PACKING_FLOATS,
	PACKING_FP8,
};

/* Before version 0.5, the packing is a part of the back end's name, such as "auto_round:gptq:exllamav2". */
static enum packing packing_of_backend(const char *name)
{
	if (strstr(name, "awq"))
		return PACKING_AWQ;
	return strstr(name, "auto_round") && !strstr(name, "gptq") ? PACKING_GPTQ_V2 : PACKING_GPTQ;
}

static enum packing read_packing(const struct json_reader *reader)
{
	static const struct {
		const char *name;
		enum packing packing;
	} packings[] = {
		{ "auto_round:auto_gptq", PACKING_GPTQ },
		{ "auto_round:gptq", PACKING_GPTQ },
		{ "auto", PACKING_GPTQ },
		{ "auto_round", PACKING_GPTQ_V2 },
		{ "auto_round:gptqmodel", PACKING_GPTQ_V2 },
		{ "auto_round:auto_awq", PACKING_AWQ },
		{ "auto_round:awq", PACKING_AWQ },
		{ "auto_round:llm_compressor", PACKING_FLOATS },
		{ "auto_round:fp8", PACKING_FP8 },
		{ "auto_round:fp8_static", PACKING_FP8 },
	};

	if (!key_value(reader, "packing_format"))
		return packing_of_backend(json_text(key_value(reader, "backend")));
	return packings[KEY_ROW(reader, "packing_format", packings, 0)].packing;
}

/* These have the tensors of compressed-tensors. */
static struct scheme float_scheme(const struct layered_keys *keys)
{
	static const char *const types[] = { "nv_fp", "nv_fp4", "mx_fp", "mx_fp4", "mx_fp8", "mx_fp_rceil" };
	const bool is_nv = strncmp(types[KEY_WORD(holder(keys, "data_type"), "data_type", types, -1)], "nv", 2) == 0;
	const bool wide = read_wide(holder(keys, "bits"), "bits");

	return (struct scheme){
		.format = wide	  ? &format_fp8
			  : is_nv ? &format_packed_nvfp4
				  : &format_packed_mxfp4,
		.block_rows = 1,
		.group = read_group(holder(keys, "group_size"), is_nv ? NVFP4_GROUP : MX_GROUP),
	};
}

/* The group_size is a block's rows and columns, or 0 for one scale, or -1 for one in each row. */
static struct scheme fp8_scheme(const struct layered_keys *keys)
{
	const struct json_reader *reader = holder(keys, "group_size");
	json_object *size = key_value(reader, "group_size");
	struct scheme scheme = { &format_fp8 };

	if (json_length(size))
		read_block(reader, "group_size", &scheme);
	else if (!json_is_integer_in(size, 0, 0))
		scheme = (struct scheme){ &format_fp8, 1, read_group(reader, 0) };
	return scheme;
}

static bool read_auto_round_scheme(const struct layered_keys *keys, struct scheme *scheme)
{
	const int input_bits = json_object_get_int(key_value(holder(keys, "act_bits"), "act_bits"));

	if (json_object_get_int(key_value(holder(keys, "bits"), "bits")) >= 16)
		return false;

	const enum packing packing = read_packing(&keys->base);
	if (packing == PACKING_FLOATS)
		*scheme = float_scheme(keys);
	else if (packing == PACKING_FP8)
		*scheme = fp8_scheme(keys);
	else
		*scheme = packing == PACKING_AWQ ? awq_scheme(keys) : gptq_scheme(keys, packing == PACKING_GPTQ);
	if (scheme->format == &format_packed_nvfp4 && input_bits == 4) {
		scheme->rounding = ROUNDING_NVFP4;
		scheme->rounding_group = NVFP4_GROUP;
	} else if (packing == PACKING_FP8 && input_bits == 8) {
		read_fp8_activations(&keys->base, scheme);
	} else {
		scheme->other_rounding = input_bits > 0 && input_bits < 16;
	}
	return true;
}

/* A key of extra_config is a module's name or a regular expression. */
void read_auto_round(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes)
{
	const struct json_reader extra = json_reader_enter(reader, "extra_config");
	struct declaration declaration;

	refuse_rotation(reader, "rotation_config");
	refuse_rotation(reader, "spinquant_config");
	refuse_rotation(reader, "hadamard_config");
	declare_base(reader, read_auto_round_scheme, schemes);
	if (!extra.json)
		return;
	json_object_object_foreach (extra.json, name, value) {
		const struct json_reader override = json_reader_enter(&extra, name);

		if (!value || !read_declaration(&declaration, reader, &override, read_auto_round_scheme))
			continue;
		if (strpbrk(name, "*+?^$()[]{}|\\"))
			declare_for_pattern(schemes, &declaration, name, false);
		else
			declare_for_name(schemes, &declaration, name);
	}
}
