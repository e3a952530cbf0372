/* A matrix as the kernels read it.
 *
 * It is cut into panels of panel_width outputs, and a panel into blocks of `group` inputs. A block is a head and then
 * lines, and a line has one word for each output, which holds that output's weights for the next input or few:
 *
 *     panel:  [block] [block] ...                      the last may be short; spare outputs and inputs are zeroed
 *     block:  [scales] [zeros] [line] [line] ...       floats have no head, and symmetric integers no zeros
 *     line:   [word of output 0] ... [word of output 31]
 *
 * So memory is read front to back, outputs lie across the vector lanes, and each output is summed in one fixed order,
 * however many rows share the pass. That is what makes results batch invariant.
 *
 * A word of codes is one byte, or four for a matrix that takes dot products. In a row of 4-bit codes, each four bytes
 * hold inputs 0 to 3 in their low nibbles and 4 to 7 in their high ones. */
#pragma once

#include <stddef.h>

#include "common/util.h"
#include "kernels/image.h"
#include "kernels/matrices.h"

/* A block's inputs are padded to a multiple of this. */
#define STEP_INPUTS 8

enum packed_layout {
	PACKED_F32,
	PACKED_F16,
	PACKED_BF16,
	PACKED_E4M3, /* decodes to 1 / E4M3_FACTOR of its value, and NaN is kept in the scale */
	PACKED_UINT8,
	PACKED_UINT4,
	PACKED_E2M1, /* decodes to twice its value, which is an integer */
};

/* Between the exponent biases of E4M3 and F16. */
#define E4M3_FACTOR 0x1p8f

static inline bool layout_is_float(enum packed_layout layout)
{
	return layout <= PACKED_BF16;
}

static inline size_t layout_bits(enum packed_layout layout)
{
	return layout == PACKED_F32 ? 32 : layout_is_float(layout) ? 16 : layout <= PACKED_UINT8 ? 8 : 4;
}

/* What a row goes through before it meets a matrix; see struct quantization. */
struct input_rule {
	image_offset scale, order;
	struct rounding rounding;
};

struct packed {
	enum packed_layout layout;
	enum scale_type scale_type;
	uint32_t inputs, outputs;
	uint32_t panel_width; /* the family's, or one vector for floats with fewer outputs than that */
	uint32_t group;
	uint32_t scales_size, head_size; /* what the head has beyond its scales is zeros, a byte each */
	uint32_t dot_group;		 /* 0, or the matrix takes its input as bytes, with a scale for so many */
	float factor;			 /* of every weight */
	size_t block_size, panel_size;

	/* Each NUMA node holds a share of the outputs, at the same place in a region of its own. */
	uint32_t share;
	size_t region_size;

	image_offset self; /* This struct is in the image too. */
	image_offset data; /* This is 0 if the matrix was left out. */
	image_offset bias; /* This has a float for each output, or is 0. */
	struct input_rule input;
};

/* Finds one of the matrix's arrays, or gives NULL if it has none. */
static inline void *packed_array(const struct packed *packed, image_offset array)
{
	return array ? (char *)packed - packed->self + array : NULL;
}

/* E4M3 is shifted into F16 in 16-bit lanes, and BF16 into F32 in 32-bit ones. */
static inline size_t packed_word_size(const struct packed *packed)
{
	if (packed->layout == PACKED_F16 || packed->layout == PACKED_E4M3)
		return 2;
	return layout_is_float(packed->layout) || packed->dot_group ? 4 : 1;
}

/* Of the lines for that many inputs. */
static inline size_t packed_lines_size(const struct packed *packed, size_t inputs)
{
	return ROUND_UP(inputs, STEP_INPUTS) * layout_bits(packed->layout) / 8 * packed->panel_width;
}

static inline char *packed_panel(const struct packed *packed, uint32_t first_output)
{
	return (char *)packed_array(packed, packed->data) + first_output / packed->share * packed->region_size +
	       first_output % packed->share / packed->panel_width * packed->panel_size;
}

/* A row of bytes has a code for each input, padded with zeros, and then the scales. */
#define DOT_MAX_GROUP 32

static inline size_t byte_row_first_scale(uint32_t inputs)
{
	return ROUND_UP(inputs, DOT_MAX_GROUP) / sizeof(float);
}
