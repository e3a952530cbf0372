#include "checkpoint/quant/format.h"

#include <stdarg.h>
#include <stdio.h>

const struct format format_fp8 = {
	.coding = CODING_E4M3,
	.codes = "weight",
	.code_type = "F8_E4M3",
	.scales = { "weight_scale", "weight_scale_inv", "scale_inv", "scale" }, /* each multiplies */
	.activation_scales = { "input_scale", "activation_scale" },
};

const struct format format_gptqmodel_fp8 = {
	.coding = CODING_E4M3,
	.codes = "weight",
	.code_type = "F8_E4M3",
	.scales = { "weight_scale_inv" },
	.scale_type = "F32",
	.scales_divide = true,
};

const struct format format_int8 = {
	.coding = CODING_UINT8,
	.codes = "weight",
	.code_type = "I8",
	.flip = 0x80,
	.scales = { "weight_scale" },
	.smoothing = "pre_quant_scale",
	.activation_scales = { "input_scale" },
};

#define PACKED_INTEGERS                                                                                                \
	.codes = "weight_packed", .code_type = "I32", .scales = { "weight_scale" }, .zeros = "weight_zero_point",      \
	.group_index = "weight_g_idx", .activation_scales = { "input_scale" }, .shape = "weight_shape"

const struct format format_packed_int4 = { CODING_UINT4, PACKED_INTEGERS };
const struct format format_packed_int8 = { CODING_UINT8, PACKED_INTEGERS };

#define QWEIGHT                                                                                                        \
	.codes = "qweight", .code_type = "I32", .transposed = true, .scales = { "scales" }, .zeros = "qzeros",         \
	.zero_bias = true

static const uint8_t awq_order[] = { 0, 4, 1, 5, 2, 6, 3, 7 };

const struct format format_gptq4 = { CODING_UINT4, QWEIGHT, .group_index = "g_idx" };
const struct format format_gptq8 = { CODING_UINT8, QWEIGHT, .group_index = "g_idx" };
const struct format format_awq = { CODING_UINT4, QWEIGHT, .across_rows = true, .field_order = awq_order };

const struct format format_modelopt_int4 = {
	.coding = CODING_UINT4,
	.codes = "weight",
	.code_type = "U8",
	.across_rows = true,
	.flip = 8,
	.scales = { "weight_scale" },
	.smoothing = "pre_quant_scale",
	.activation_scales = { "input_scale" },
	/* A W4A8 kernel divides the scales by it, to fit FP8, and multiplies it back as part of the expert's alpha. */
	.redundant = "weight_scale_2",
};

const struct format format_modelopt_nvfp4 = {
	.coding = CODING_E2M1,
	.codes = "weight",
	.code_type = "U8",
	.scales = { "weight_scale" },
	.scale_type = "F8_E4M3",
	.outer_scale = "weight_scale_2",
	.smoothing = "pre_quant_scale",
	.activation_scales = { "input_scale" },
};

const struct format format_modelopt_mxfp4 = {
	.coding = CODING_E2M1,
	.codes = "weight",
	.code_type = "U8",
	.scales = { "weight_scale" },
	.scale_type = "U8",
	.activation_scales = { "input_scale" },
};

const struct format format_packed_nvfp4 = {
	.coding = CODING_E2M1,
	.codes = "weight_packed",
	.code_type = "U8",
	.scales = { "weight_scale" },
	.scale_type = "F8_E4M3",
	.outer_scale = "weight_global_scale",
	.outer_divides = true,
	.activation_scales = { "input_global_scale" },
};

const struct format format_packed_mxfp4 = {
	.coding = CODING_E2M1,
	.codes = "weight_packed",
	.code_type = "U8",
	.scales = { "weight_scale" },
	.scale_type = "U8",
};

const struct format format_gpt_oss_mxfp4 = {
	.coding = CODING_E2M1,
	.codes = "blocks",
	.code_type = "U8",
	.in_blocks = true,
	.scales = { "scales" },
	.scale_type = "U8",
};

const struct format format_deepseek_fp4 = {
	.coding = CODING_E2M1,
	.codes = "weight",
	.code_type = "I8",
	.scales = { "scale", "weight_scale_inv" },
	.scale_type = "F8_E8M0",
};

struct tensor_name tensor_name(const char *format, ...)
{
	struct tensor_name name;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(name.text, sizeof name.text, format, arguments);
	va_end(arguments);
	return name;
}

struct tensor_name weight_part(const char *weight, const char *part)
{
	const char *last = strrchr(weight, '.');

	if (last && strcmp(last, ".weight") == 0)
		return tensor_name("%.*s.%s", (int)(last - weight), weight, part);
	return strcmp(part, "weight") == 0 ? tensor_name("%s", weight) : tensor_name("%s_%s", weight, part);
}
