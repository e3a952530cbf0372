/* What the back end remembers of the experts that llama.cpp has handed over, in place of their weights. */
#pragma once

#include <moe.h>

#include "client/ggml/abi.h"
#include "common/experts_digest.h"

struct held_layer {
	uint32_t number;
	uint32_t tensors; /* a mask of held_tensor_bit() */
	uint64_t digest;
};

/* The experts of one model. It starts zeroed. */
struct held_experts {
	struct held_layer *layers;
	size_t n_layers;
};

static inline uint32_t held_tensor_bit(struct experts_name name)
{
	return 1U << (name.matrix * N_EXPERTS_PARTS + name.part);
}

/* `data` is the whole of the tensor. */
int held_add(struct held_experts *held, const struct ggml_tensor *tensor, struct experts_name name, const void *data,
	     struct error *err);
void held_clear(struct held_experts *held);

/* Returns NULL if no tensor of that layer is held. */
struct held_layer *held_find(const struct held_experts *held, uint32_t number);

/* Returns 0 if a model of the daemon has these layers and no others, with these digests. */
int held_compare(const struct held_experts *held, const struct moe_model *model, struct error *err);
