/* The names of an adapter's tensors: how trainers vary them, and which part of a model each stands for. */
#pragma once

#include "checkpoint/config/model_config.h"
#include "checkpoint/container/shards.h"
#include "common/pool.h"

#define ADAPTER_ROOT "base_model.model." /* PEFT puts this before the model's names */

/* Gives each tensor of the list the name that PEFT saves for a model without wrappers, and sorts the list again. The
 * tensors that are renamed are copies in the pool. */
int adapter_names_normalize(struct tensor_list tensors, struct pool *pool, struct error *err);

/* Returns the name of a wrapper of PyTorch's that the text mentions, or NULL. */
const char *adapter_wrapper_in(const char *text);

enum model_part {
	PART_ELSEWHERE, /* attention, a dense layer, or a tower beside the language model */
	PART_ROUTED,	/* the routed experts */
	PART_BLOCK,	/* the rest of a MoE block */
};

/* Goes by the family's names for the modules of a block, so the name may start in any way. */
enum model_part adapter_part_of(const struct model_config *model, const char *name);
