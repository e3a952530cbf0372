/* Finds the tensors of one weight, and from them its format. */
#pragma once

#include "checkpoint/layer/block.h"
#include "checkpoint/quant/matrix.h"
#include "checkpoint/quant/weight.h"

/* Checks the weight's tensors and marks them as taken. `ret` has room for each stacked matrix, or for one matrix. */
int bind_weight(struct layer_block *block, const struct weight *weight, struct matrix *ret, struct error *err);

/* Binds one quantized matrix of a safetensors file, and presents its values in F32. If the weight's rows are 0, its
 * size is taken from its tensors. */
int bind_decoded(struct layer_block *block, const struct weight *weight, struct matrices *ret,
		 const struct format **ret_format, struct error *err);
