/* The tensors of `moectl synth`. For inputs of unit variance, logits and each expert's outputs have about unit variance
 * too. A layer's values do not depend on the number of layers or, but for rounding, on a float dtype. */
#pragma once

#include "checkpoint/config/model_config.h"
#include "checkpoint/synth/values.h"

/* Lists every MoE tensor that the config implies. The experts take its first scheme, if it has one. */
int synth_model(struct tensor_plan *plan, const struct model_config *config, enum dtype dtype, struct error *err);

/* Lists a LoRA update to every matrix of every expert, of about a quarter of that matrix's size. */
int synth_adapter(struct tensor_plan *plan, const struct model_config *config, enum dtype dtype, uint32_t rank,
		  struct error *err);
