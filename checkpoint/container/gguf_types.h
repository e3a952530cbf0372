/* The tensor types of GGUF, as data. A row of a quantized tensor is a run of blocks, each with its own scales. */
#pragma once

#include "kernels/matrices.h"

#define GGUF_MAX_BLOCK_WEIGHTS 256

struct gguf_type {
	const char *name;
	uint32_t block_weights, block_bytes;
	enum dtype dtype; /* DTYPE_NONE if enum dtype has no such type */

	/* Only a quantized type that is served has the rest. */
	struct quantization quantization;
	uint32_t scale_at; /* where a block has its scale, which the offset follows if there is one */
	void (*unpack_codes)(uint8_t *restrict codes, const uint8_t *restrict block);
	void (*unpack_multipliers)(struct weight_group *restrict groups, const uint8_t *restrict block);
};

/* These return NULL for an unknown type. Letter case is ignored. */
const struct gguf_type *gguf_type_by_number(uint32_t number);
const struct gguf_type *gguf_type_by_name(const char *name);

uint32_t gguf_type_number(const struct gguf_type *type);

static inline bool gguf_type_is_served(const struct gguf_type *type)
{
	return dtype_is_float(type->dtype) || type->unpack_codes;
}

struct name_list gguf_served_types(void);

/* These take `count` consecutive blocks of a quantized type that is served. */
void gguf_unpack_codes(const struct gguf_type *type, uint8_t *codes, const uint8_t *blocks, size_t count);
void gguf_unpack_groups(const struct gguf_type *type, struct weight_group *groups, const uint8_t *blocks, size_t count);
void gguf_dequantize(const struct gguf_type *type, float *weights, const uint8_t *blocks, size_t count);
