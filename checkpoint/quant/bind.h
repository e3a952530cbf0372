/* Finds the tensors of one weight, and from them its format. */
#pragma once

#include "checkpoint/layer/block.h"
#include "checkpoint/quant/matrix.h"
#include "checkpoint/quant/weight.h"

/* Checks the weight's tensors and marks them as taken. `ret` has room for each stacked matrix, or for one matrix. */
int bind_weight(struct layer_block *block, const struct weight *weight, struct matrix *ret, struct error *err);
