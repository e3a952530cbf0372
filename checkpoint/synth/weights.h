/* The tensors of `moectl synth`. For inputs of unit variance, logits and each expert's outputs have about unit variance
 * too. A layer's values do not depend on the number of layers or, but for rounding, on a float dtype. */
#pragma once

#include "checkpoint/synth/gguf.h"
#include "checkpoint/synth/values.h"

/* With a rank of 0, this lists every MoE tensor that the config implies; the experts take `scheme`, unless it is
 * NULL. Otherwise it lists a LoRA update to every matrix of every expert, of about a quarter of that matrix's size. */
int synth_tensors(struct tensor_plan *plan, const struct model_config *config, const struct scheme *scheme,
		  enum dtype dtype, uint32_t rank, struct error *err);

/* Lists every MoE tensor of a config that has GGUF's names. What is not an expert's matrix is F32. */
int synth_gguf_tensors(struct tensor_plan *plan, const struct model_config *config, const struct gguf_mix *mix,
		       struct error *err);
