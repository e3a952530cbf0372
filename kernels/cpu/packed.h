/* A matrix as the kernels read it.
 *
 * It is cut into panels of panel_width outputs, and a panel into blocks of inputs. A block is a head and then lines,
 * and a line has one word for each output, which holds that output's weights for the next input or few:
 *
 *     panel:  [block] [block] ...            the last may be short; spare outputs and inputs are zeroed
 *     block:  [head] [line] [line] ...       floats have no head
 *     head:   [scales] [offsets or zeros] [scale multipliers] [offset multipliers]
 *     line:   [word of output 0] ... [word of output 31]
 *
 * So memory is read front to back, outputs lie across the vector lanes, and each output is summed in one fixed order,
 * however many rows share the pass. That is what makes results batch invariant.
 *
 * Codes are packed in runs of 32 inputs. A run of n-bit codes is n quads of bytes, which are split into a low plane of
 * 8, 4 or 2 bits and a high plane of the rest. Each byte of a quad has one field for every fourth input, so a shift and
 * a mask give four consecutive inputs. This is a run of 6-bit codes, with the first input of each field:
 *
 *     low plane:   [4|0] [12|8] [20|16] [28|24]       high plane:   [12|8|4|0] [28|24|20|16]
 *
 * A word is a whole quad in a matrix that takes dot products, and one byte of it otherwise. */
#pragma once

#include <stddef.h>

#include "common/util.h"
#include "common/vectorised.h"
#include "kernels/image.h"
#include "kernels/matrices.h"

#define RUN_INPUTS 32
#define RUN_QUADS (RUN_INPUTS / 4)

/* The inputs of a matrix of floats are padded to a multiple of this. */
#define FLOAT_STEP_INPUTS 8

/* E4M3 decodes to its value divided by this, which is the ratio between the exponent biases of E4M3 and F16. */
#define E4M3_FACTOR 0x1p8f

/* What a row goes through before it meets a matrix; see struct quantization. */
struct input_rule {
	image_offset scale, order;
	struct rounding rounding;
	uint32_t dot_group; /* Unless this is 0, the row then becomes bytes, in groups of 16 or 32. */
	bool to_bf16;	    /* The row is rounded to BF16, and goes through nothing else. */
};

static inline bool input_rule_applies(const struct input_rule *rule)
{
	return rule->scale || rule->order || rule->rounding.kind || rule->dot_group || rule->to_bf16;
}

static inline bool input_rules_equal(const struct input_rule *a, const struct input_rule *b)
{
	return a->scale == b->scale && a->order == b->order && a->dot_group == b->dot_group &&
	       a->to_bf16 == b->to_bf16 && a->rounding.kind == b->rounding.kind &&
	       a->rounding.group == b->rounding.group && a->rounding.scale == b->rounding.scale;
}

/* The offsets of a head's arrays, each of which has an element for every output. The scales come first, and the others
 * are 0 if the matrix lacks them. With multipliers there is an array of each kind of multiplier for every group, and
 * one of everything else. Without, there is one of everything for every group. */
struct head_layout {
	uint32_t offsets, zeros, scale_multipliers, offset_multipliers;
	uint32_t size;
};

struct packed {
	enum coding coding; /* E2M1 decodes to twice its value, and an E4M3 NaN is kept in the scale. */
	enum dtype dtype;   /* Only CODING_FLOAT has one. */
	enum scale_type scale_type;
	uint32_t inputs, outputs;
	uint32_t panel_width; /* This is the family's, or one vector for floats with fewer outputs than that. */
	uint32_t group;	      /* The inputs that share a scale: 16, or whole runs. */
	uint32_t block;	      /* The inputs that share a head: a run, a group or a supergroup. */
	struct head_layout head;
	float factor; /* Every weight is multiplied by this. */
	size_t block_size, panel_size;

	/* Each NUMA node holds a share of the outputs, at the same place in a region of its own. */
	uint32_t share;
	size_t region_size;

	image_offset self; /* This struct is in the image too. */
	image_offset data;
	image_offset bias; /* This has a float for each output, or is 0. */
	struct input_rule input;
};

/* Finds one of the matrix's arrays, or gives NULL if it has none. */
static inline void *packed_array(const struct packed *packed, image_offset array)
{
	return array ? (char *)packed - packed->self + array : NULL;
}

static inline bool packed_is_bf16(const struct packed *packed)
{
	return packed->coding == CODING_FLOAT && packed->dtype == DTYPE_BF16;
}

/* E4M3 is shifted into F16 in 16-bit lanes, and BF16 into F32 in 32-bit ones. */
static inline size_t packed_word_size(const struct packed *packed)
{
	if (packed->coding == CODING_FLOAT)
		return packed->dtype == DTYPE_F16 ? 2 : 4;
	return packed->coding == CODING_E4M3 ? 2 : packed->input.dot_group ? 4 : 1;
}

/* Returns the bytes that one output's weights take for that many inputs, with their padding. */
static inline size_t packed_row_size(const struct packed *packed, size_t inputs)
{
	if (packed->coding == CODING_FLOAT)
		return ROUND_UP(inputs, FLOAT_STEP_INPUTS) * (packed->dtype == DTYPE_F32 ? 4 : 2);
	return ROUND_UP(inputs, RUN_INPUTS) / 8 * coding_bits(packed->coding);
}

static inline size_t packed_lines_size(const struct packed *packed, size_t inputs)
{
	return packed_row_size(packed, inputs) * packed->panel_width;
}

static inline char *packed_panel(const struct packed *packed, uint32_t first_output)
{
	return (char *)packed - packed->self + packed->data + first_output / packed->share * packed->region_size +
	       first_output % packed->share / packed->panel_width * packed->panel_size;
}

/* What decides the layout of a block of codes. */
struct block_format {
	enum coding coding;
	enum scale_type scale_type;
	uint32_t group;
	bool offsets, multipliers, zeros;
};

static inline uint32_t head_append(struct head_layout *head, bool present, uint32_t size)
{
	if (!present)
		return 0;
	head->size += size;
	return head->size - size;
}

/* The matrix must have its panel_width. A kernel calls this with constants, so that the compiler knows the layout. */
TEMPLATE void packed_set_format(struct packed *packed, struct block_format format)
{
	const uint32_t block = format.multipliers ? SUPERGROUP : MAX(format.group, RUN_INPUTS);
	const uint32_t bytes = block / format.group * packed->panel_width;
	const uint32_t scales = (format.multipliers ? packed->panel_width : bytes) * scale_size(format.scale_type);
	struct head_layout head = { .size = scales };

	head.offsets = head_append(&head, format.offsets, scales);
	head.zeros = head_append(&head, format.zeros, bytes);
	head.scale_multipliers = head_append(&head, format.multipliers, bytes);
	head.offset_multipliers = head_append(&head, format.multipliers && format.offsets, bytes);
	packed->coding = format.coding;
	packed->scale_type = format.scale_type;
	packed->group = format.group;
	packed->block = block;
	packed->head = head;
	packed->block_size = head.size + packed_lines_size(packed, block);
}

static inline bool packed_has_format(const struct packed *packed, struct block_format format)
{
	return packed->coding == format.coding && packed->scale_type == format.scale_type &&
	       packed->group == format.group && !packed->head.offsets == !format.offsets &&
	       !packed->head.scale_multipliers == !format.multipliers && !packed->head.zeros == !format.zeros;
}

/* A row of bytes is a series of these, for whole runs. The sums apply a zero point or an offset once for the group. */
struct byte_group {
	float scale;
	float scaled_sum;
	int32_t negated_sum;
	int8_t codes[]; /* There are dot_group of them, and none is -128. */
};
