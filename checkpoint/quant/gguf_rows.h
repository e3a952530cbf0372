/* Reads a GGUF tensor of a quantized type that is served, by rows or by columns. */
#pragma once

#include "checkpoint/container/gguf_types.h"
#include "checkpoint/container/grid.h"

enum gguf_view {
	GGUF_CODES,  /* a byte for each weight */
	GGUF_GROUPS, /* a struct weight_group for each group */
	GGUF_FLOATS, /* each weight's value, in F32 */
};

/* Reads `count` weights, from weight `first` of the whole tensor on. Both numbers are whole blocks. */
int gguf_read_weights(const struct tensor *tensor, enum gguf_view view, uint64_t first, uint64_t count, void *out,
		      struct error *err);

/* Reads part of a matrix, with one pass over the file for both its codes and its groups. */
int gguf_read_columns(const struct grid *grid, struct submatrix part, struct buffers *buffers, struct columns *ret,
		      struct error *err);

static inline bool is_gguf_quantized(const struct tensor *tensor)
{
	return tensor->gguf_type && tensor->gguf_type->quantization.coding != CODING_FLOAT;
}
