/* The operations that a request can ask of a layer, and the tensors that each reads and writes. */
#pragma once

#include <stdbool.h>

#include "kernels/check.h"

/* The values are those of the protocol and of enum moe_op. */
enum op {
	OP_EXPERTS = 1,
	OP_LAYER,
	OP_ROUTE,
	OP_END,
};

enum {
	TENSOR_X,
	TENSOR_Y,
	TENSOR_IDS,
	TENSOR_WEIGHTS,
	TENSOR_TOKEN_IDS,
	TENSOR_LOGITS,
	N_TENSORS
};

/* These are flags. An operation has no use for a tensor that has none of them. */
enum tensor_use {
	USE_READ = 1,
	USE_WRITTEN = 2,
	USE_OPTIONAL = 4,
	USE_IGNORED = 8, /* A caller may give the tensor, but nothing looks at it. */
};

struct op_info {
	const char *name;
	bool routes;	   /* The layer's router chooses the experts. Otherwise the caller does, and also chooses K. */
	bool runs_experts; /* The routed experts run. */
	bool is_whole;	   /* The norms, the latent projections and the shared expert run too. */
	unsigned uses[N_TENSORS];
};

extern const struct op_info op_table[OP_END];

/* Token ids are ignored in a layer that is not hash-routed, so that a caller need not know which layers are. */
static inline unsigned op_use(enum op op, int tensor, const struct layer_sizes *layer)
{
	if (tensor == TENSOR_TOKEN_IDS && !layer->vocabulary)
		return USE_IGNORED;
	return op_table[op].uses[tensor];
}

/* Returns the length of a row of the tensor. */
uint32_t op_columns(enum op op, int tensor, uint32_t top_k, const struct layer_sizes *layer);

/* Checks that the operation exists, and that it may have `top_k` slots in each row of this layer. */
int op_check(int op, uint64_t top_k, const struct layer_sizes *layer, struct error *err);
