/* The tensor types of GGUF, as data. A row of a quantized tensor is a run of blocks, each with its own scales. */
#pragma once

#include "kernels/matrices.h"

#define GGUF_MAX_BLOCK_WEIGHTS 256

/* Where a block has the low or the high bits of its codes. From byte `at` on, each `stretch` bytes hold the fields of
 * some consecutive columns: first the lowest field of each of those bytes, then the next. */
struct gguf_plane {
	uint8_t at, stretch; /* The stretch is a power of two. */
};

struct gguf_type {
	const char *name;
	uint32_t block_weights, block_bytes;
	enum dtype dtype; /* DTYPE_NONE if enum dtype has no such type */

	/* Only a quantized type that is served has the rest. */
	struct quantization quantization;
	uint32_t scale_at; /* where a block has its scale, which the offset follows if there is one */
	struct gguf_plane low, high;
	uint8_t flip; /* This is XORed with a code, which turns two's complement into offset binary. */

	/* This takes n blocks side by side, so that byte b of block i is blocks[b * n + i]. The multipliers of the
	 * groups come out in the same way. */
	void (*unpack_multipliers)(uint8_t *restrict scales, uint8_t *restrict offsets, const uint8_t *restrict blocks,
				   size_t n);
};

/* These return NULL for an unknown type. Letter case is ignored. */
const struct gguf_type *gguf_type_by_number(uint32_t number);
const struct gguf_type *gguf_type_by_name(const char *name);

uint32_t gguf_type_number(const struct gguf_type *type);

static inline bool gguf_type_is_served(const struct gguf_type *type)
{
	return dtype_is_float(type->dtype) || type->quantization.coding != CODING_FLOAT;
}

struct name_list gguf_served_types(void);

/* Stores where each of a block's codes has its field of that many bits, as a number of bits from the block's start. */
void gguf_locate_fields(const struct gguf_type *type, struct gguf_plane plane, uint32_t bits, uint32_t *positions);

/* These take `count` consecutive blocks of a quantized type that is served. */
void gguf_unpack_codes(const struct gguf_type *type, uint8_t *codes, const uint8_t *blocks, size_t count);
void gguf_unpack_groups(const struct gguf_type *type, struct weight_group *groups, const uint8_t *blocks, size_t count);
void gguf_dequantize(const struct gguf_type *type, float *weights, const uint8_t *blocks, size_t count);
