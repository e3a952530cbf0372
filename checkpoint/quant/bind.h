/* Finds the tensors of one weight, and from them its format. */
#pragma once

#include "checkpoint/layer/block.h"
#include "checkpoint/quant/matrix.h"
#include "checkpoint/quant/weight.h"

/* Takes and checks the tensors. `ret` has room for each stacked matrix, or for one. */
int bind_weight(struct block *block, const struct weight *weight, struct matrix *ret, struct error *err);
