#include "checkpoint/synth/config.h"

#include <strings.h>

#include "checkpoint/checkpoint.h"
#include "common/json.h"
#include "common/util.h"

#define JSON(...) #__VA_ARGS__

/* clang-format off */
#define COMPRESSED(format, weights, inputs) \
	"{\"quant_method\": \"compressed-tensors\", \"format\": \"" format "\", \"config_groups\": {\"group_0\": " \
	"{\"weights\": " weights ", \"input_activations\": " inputs "}}}"
#define NVFP4 JSON({"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16})

static const struct synth_format formats[] = {
	{ "bf16", DTYPE_BF16 },
	{ "f16", DTYPE_F16 },
	{ "f32", DTYPE_F32 },
	{ "fp8", DTYPE_BF16, JSON({"quant_method": "fp8", "weight_block_size": [128, 128]}) },
	{ "fp8-tensor", DTYPE_BF16, JSON({"quant_method": "fp8", "activation_scheme": "static"}) },
	{ "fp8-channel", DTYPE_BF16, COMPRESSED("float-quantized",
		JSON({"type": "float", "num_bits": 8, "strategy": "channel"}),
		JSON({"type": "float", "num_bits": 8, "strategy": "token", "dynamic": true})) },
	{ "int8", DTYPE_BF16, COMPRESSED("int-quantized", JSON({"num_bits": 8, "strategy": "channel"}), "null") },
	{ "int4", DTYPE_BF16, COMPRESSED("pack-quantized",
		JSON({"num_bits": 4, "strategy": "group", "group_size": 32}), "null") },
	{ "int4-asym", DTYPE_BF16, COMPRESSED("pack-quantized",
		JSON({"num_bits": 4, "strategy": "group", "group_size": 128, "symmetric": false}), "null") },
	{ "gptq", DTYPE_F16, JSON({"quant_method": "gptq", "bits": 4, "group_size": 128}) },
	{ "gptq-act-order", DTYPE_F16, JSON({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": true}) },
	{ "awq", DTYPE_F16, JSON({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}) },
	{ "w4a8", DTYPE_BF16, JSON({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}) },
	{ "mxfp4", DTYPE_BF16, COMPRESSED("mxfp4-pack-quantized",
		JSON({"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}), "null") },
	{ "nvfp4", DTYPE_BF16, JSON({"quant_method": "modelopt", "quant_algo": "NVFP4"}) },
	{ "nvfp4-ct", DTYPE_BF16, COMPRESSED("nvfp4-pack-quantized", NVFP4, NVFP4) },
};

static const char gpt_oss_mxfp4[] = JSON({"quant_method": "mxfp4"});
/* clang-format on */

int synth_format_find(const char *name, const struct synth_format **ret, struct error *err)
{
	struct name_list names = { "" };

	for (const struct synth_format *format = formats; format < formats + ARRAY_SIZE(formats); format++) {
		if (strcasecmp(name, format->name) == 0) {
			*ret = format;
			return 0;
		}
		name_list_add(&names, format->name);
	}
	return error_set(err, -EINVAL, "\"%.80s\" is not a format; choose one of %s", name, names.text);
}

static void add_layers(json_object *config, const struct model_family *family, uint32_t layers)
{
	char pattern[CHECKPOINT_MAX_LAYERS + 1] = "";

	json_add_count(config, family->layer_rule == LAYERS_ENCODER_DECODER ? "num_layers" : family->layers_key,
		       layers);
	if (family->token_experts)
		json_add_count(config, "num_hash_layers", 0);
	switch (family->layer_rule) {
	case LAYERS_AFTER_DENSE:
		json_add_count(config, family->dense_key, 0);
		break;
	case LAYERS_SPARSE_STEP:
		if (family->default_dense_layers)
			json_add(config, "mlp_only_layers", json_object_new_array());
		break;
	case LAYERS_PERIODIC:
		json_add_count(config, "expert_layer_period", 1);
		json_add_count(config, "expert_layer_offset", 0);
		break;
	case LAYERS_RANGE:
		json_add_count(config, "moe_layer_start_index", 0);
		break;
	case LAYERS_PATTERN:
		json_add_text(config, "hybrid_override_pattern", memset(pattern, 'E', layers));
		break;
	case LAYERS_IF_ENABLED:
		json_add(config, "enable_moe_block", json_object_new_boolean(true));
		break;
	case LAYERS_ENCODER_DECODER:
		json_add_count(config, "encoder_sparse_step", 1);
		json_add_count(config, "num_decoder_layers", 0);
		break;
	default:
		break;
	}
}

static void add_sizes(json_object *config, const struct synth_shape *shape)
{
	const struct model_family *family = &shape->family;

	json_add_count(config, family->hidden_key, shape->hidden);
	json_add_count(config, family->width_key, shape->width);
	json_add_count(config, family->experts_keys[0], shape->experts);
	if (family->identity_key)
		json_add_count(config, family->identity_key, shape->experts / 2);
	if (family->shared.width_key)
		json_add_count(config, family->shared.width_key, (uint64_t)shape->shared * shape->width);
	else if (family->shared.count_key)
		json_add_count(config, family->shared.count_key, shape->shared);
	if (shape->latent)
		json_add_count(config, family->latent_key, shape->latent);
}

static void add_routing(json_object *config, const struct synth_shape *shape)
{
	const struct model_family *family = &shape->family;
	const struct topk_method *method = &family->topk_methods[shape->groups && family->topk_methods[1].name];

	json_add_count(config, family->top_k_key, shape->top_k);
	if (family->renormalize != RENORMALIZE_ALWAYS)
		json_add(config, "norm_topk_prob", json_object_new_boolean(family->renormalize != RENORMALIZE_NEVER));
	if (family->default_scale)
		json_add_real(config, family->router_keys.scale, shape->scale);
	if (method->group_leaders) {
		json_add_text(config, "topk_method", method->name);
		json_add_count(config, "n_group", MAX(shape->groups, 1));
		json_add_count(config, "topk_group", MAX(shape->top_groups, 1));
	}
}

json_object *synth_config(const struct synth_shape *shape, const struct synth_format *format, uint32_t layers)
{
	const struct model_family *family = &shape->family;
	const bool is_gpt_oss_mxfp4 = family->layouts[0]->interleaved && strcmp(format->name, "mxfp4") == 0;
	json_object *config = json_object_new_object();

	json_add_text(config, "model_type", family->model_types[0]);
	add_layers(config, family, layers);
	add_sizes(config, shape);
	add_routing(config, shape);
	if (family->generic)
		json_add_text(config, family->activation_key, "swiglu");
	if (format->quantization)
		json_add(config, "quantization_config",
			 json_tokener_parse(is_gpt_oss_mxfp4 ? gpt_oss_mxfp4 : format->quantization));
	return config;
}
