/* Binds the LoRA tensors under a block to the matrices that they update, which gives an adapter description. */
#pragma once

#include "checkpoint/layer/block.h"
#include "checkpoint/lora/adapter_config.h"
#include "checkpoint/lora/names.h"

/* Takes the tensors of the routed and shared experts. The description points into the block's pool. */
int describe_updates(struct adapter_desc *desc, struct layer_block *block, const struct adapter_config *config,
		     struct error *err);
