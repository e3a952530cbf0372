/* The ways in which a quantized matrix is named and stored, as data. FORMATS.md in tests/conformance draws each. */
#pragma once

#include "kernels/matrices.h"

#define TENSOR_NAME_SIZE 192 /* fits any name that a family and a format can make together */

/* Names are those of parts of a weight; see weight_part(). NULL is a part that the format does not have. */
struct format {
	enum coding coding;
	const char *codes, *code_type;
	bool across_rows;	    /* an element holds codes of consecutive rows; otherwise of consecutive columns */
	const uint8_t *field_order; /* across rows: the field of each row in AWQ's order, or NULL for ascending */
	uint8_t flip;		    /* XORed with a code, which turns two's complement into offset binary */
	bool transposed;	    /* codes, scales and zeros are stored as [inputs][outputs] */
	bool in_blocks; /* rows are cut into an axis for each scale, and are the outputs whatever the family's layout */

	const char *scales[4];	/* the scales have any one of these names */
	const char *scale_type; /* U8 stands for E8M0; NULL allows any float type, and E8M0 */
	bool scales_divide;	/* They must then be F32. */
	const char *outer_scale;
	bool outer_divides; /* the outer scale and the activation scale divide, where others multiply */
	const char *zeros;  /* I32, packed across rows */

	/* These may be absent. */
	const char *group_index;
	const char *smoothing; /* a factor for each input */
	const char *activation_scales[2];
	const char *shape;     /* the matrix's rows and columns, before they were padded to whole elements */
	const char *redundant; /* a part that only repeats what the other tensors say */
	bool zero_bias;	       /* the exporter may add a bias of zeros */
};

extern const struct format format_fp8, format_gptqmodel_fp8, format_int8, format_packed_int4, format_packed_int8,
	format_gptq4, format_gptq8, format_awq, format_modelopt_int4, format_modelopt_mxfp4, format_modelopt_nvfp4,
	format_packed_nvfp4, format_packed_mxfp4, format_gpt_oss_mxfp4, format_deepseek_fp4;

struct tensor_name {
	char text[TENSOR_NAME_SIZE];
};

struct tensor_name tensor_name(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* The name of a tensor that goes with a weight: part "bias" of "up.weight" is "up.bias", and of the bare parameter
 * "experts.up" it is "experts.up_bias". Part "weight" is the weight itself. */
struct tensor_name weight_part(const char *weight, const char *part);
