/* Recognises the part of llama.cpp's graph that one call of the daemon replaces.
 *
 *                  +-> gate product -+
 *     x, ids ------|                 |-> activation -> down product -> * weights -> K views -> sum
 *                  +-> up product ---+
 *
 * A bias may follow each product, and a scale for each expert may follow the down product. Gate and up may be halves of
 * one product, and some activations have no gate. If x has been weighted beforehand, the sum has no weights. Some
 * architectures scale the activation down before the down product, and its result up again. */
#pragma once

#include "client/ggml/held.h"

/* T is the number of tokens. A graph for warming up selects more than top_k experts, but sums only the first top_k. */
struct block {
	const struct held_experts *model;
	uint32_t layer, top_k;
	uint32_t tensors;		    /* the layer's tensors that it uses, as a mask of held_tensor_bit() */
	struct moe_experts_info arithmetic; /* without a digest */
	bool rounds_x;			    /* Every matrix that meets x is BF16, so ggml would round x to that. */

	const struct ggml_tensor *x;	   /* [T][1][hidden] */
	const struct ggml_tensor *ids;	   /* [T][top_k] */
	const struct ggml_tensor *weights; /* [T][top_k][1], or NULL if x has been weighted */
	const struct ggml_tensor *scales;  /* [experts], or NULL: a further factor of each expert's weight */
	struct ggml_tensor *y;		   /* [T][hidden] */
};

/* Says whether a node lies between a tensor of experts and the sum. ggml's scheduler gives the back end those nodes and
 * no others, so each block arrives as a graph of its own. */
bool block_contains(const struct ggml_tensor *node);

/* Returns 1 if a graph is exactly one block, or 0 if it has nothing to compute. Any other graph is refused. */
int block_match(struct ggml_cgraph *graph, struct block *ret, struct error *err);
