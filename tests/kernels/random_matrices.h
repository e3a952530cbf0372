/* Random numbers and stacks of matrices, the same on every machine for a given seed. */
#pragma once

#include <stddef.h>

#include "kernels/matrices.h"

/* The next of a sequence, which any *state may start. */
uint64_t random_next(uint64_t *state);

/* Uniform values with mean 0 and the given standard deviation. */
void random_fill(float *out, size_t n, float deviation, uint64_t *state);

/* Owns what the functions below make. They abort if memory runs out. */
struct random_pool {
	uint64_t state;
	struct random_block *blocks;
};

void *random_pool_allocate(struct random_pool *pool, size_t size);
void random_pool_free(struct random_pool *pool);

float *random_vector(struct random_pool *pool, size_t n, float deviation);

/* Values from 0.5 to 1.5. */
float *random_factors(struct random_pool *pool, size_t n);

/* Any number of matrices that keep the variance of their input. They are computed as they are read, so they take no
 * memory. DTYPE_NONE selects BF16. */
struct matrices random_stack(struct random_pool *pool, enum dtype dtype, uint32_t rows, uint32_t cols);

/* A struct quantization without its numbers. */
struct random_format {
	enum coding coding;
	enum scale_type scale_type;
	uint32_t group; /* 0 for whole rows */
	bool asymmetric;
	bool outer_scale; /* E4M3 scales always get one, since their range is too narrow without */
	bool input_scale, input_order;
	enum rounding_kind rounding;
	uint32_t rounding_group; /* for dynamic E4M3: 128, or 0 for whole rows */
	bool has_offsets, has_multipliers;
	bool power_of_two; /* as in struct rounding */
};

/* GGUF's types. Those with multipliers need rows of whole supergroups, and the others whole groups. */
#define GGUF_FORMAT(coding, group, offsets, multipliers)                                                               \
	{                                                                                                              \
		coding, SCALE_F16, group, .has_offsets = (offsets), .has_multipliers = (multipliers)                   \
	}
#define FORMAT_Q4_0 GGUF_FORMAT(CODING_UINT4, 32, false, false)
#define FORMAT_Q4_1 GGUF_FORMAT(CODING_UINT4, 32, true, false)
#define FORMAT_Q5_0 GGUF_FORMAT(CODING_UINT5, 32, false, false)
#define FORMAT_Q5_1 GGUF_FORMAT(CODING_UINT5, 32, true, false)
#define FORMAT_Q8_0 GGUF_FORMAT(CODING_UINT8, 32, false, false)
#define FORMAT_IQ4_NL GGUF_FORMAT(CODING_NL4, 32, false, false)
#define FORMAT_Q2_K GGUF_FORMAT(CODING_UINT2, 16, true, true)
#define FORMAT_Q3_K GGUF_FORMAT(CODING_UINT3, 16, false, true)
#define FORMAT_Q4_K GGUF_FORMAT(CODING_UINT4, 32, true, true)
#define FORMAT_Q5_K GGUF_FORMAT(CODING_UINT5, 32, true, true)
#define FORMAT_Q6_K GGUF_FORMAT(CODING_UINT6, 16, false, true)
#define FORMAT_IQ4_XS GGUF_FORMAT(CODING_NL4, 32, false, true)

/* Gives matrix i of a random stack the format (first + i) % n_formats, and returns the descriptions, which may be
 * changed. Some scales are negative or 0. Rounding scales suit inputs of up to 8 to 24. */
struct quantization *random_quantize(struct random_pool *pool, struct matrices *stack, uint32_t count,
				     const struct random_format *formats, size_t n_formats, size_t first);
