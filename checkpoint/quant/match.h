/* Finds the scheme under which a quantized weight is stored, from its tensors' headers. */
#pragma once

#include "checkpoint/layer/block.h"
#include "checkpoint/quant/weight.h"

struct match {
	struct weight weight;
	const struct scheme *scheme;
	const struct tensor *codes, *scales, *zeros;
	enum scale_type scale_type;
};

/* If the weight's rows are 0, its size is taken from its tensors too. */
int match_find(struct layer_block *block, const struct weight *weight, struct match *ret, struct error *err);

/* Returns the name of a part of the weight as the block spells it, or in its usual spelling if the block lacks it. */
struct tensor_name match_part_name(const struct layer_block *block, const struct match *match, const char *part);

/* These return NULL for a part that is absent, or is NULL itself. */
const struct tensor *match_part(const struct layer_block *block, const struct match *match, const char *part);
const char *match_input_scale(const struct layer_block *block, const struct match *match);
