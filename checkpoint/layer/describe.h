/* Binds a block's tensors to the sizes and rules of the config, which gives a layer description. */
#pragma once

#include "checkpoint/layer/block.h"

/* The description points into the block's pool, so it is valid until the block is closed. */
int describe_layer(struct layer_desc *desc, struct layer_block *block, enum layer_kind kind, struct error *err);
