/* A LoRA update as the kernels read it. A rank may be as low as 1, so the layout of packed.h would be mostly padding.
 * Both factors therefore lie along their long side, and keep their dtype:
 *
 *     A:   [rank][inputs]                 each row is padded with zeros to whole vectors
 *     B:   [panel][rank][panel_width]     spare outputs are zeroed
 */
#pragma once

#include "common/dtype.h"
#include "kernels/image.h"

/* A or B of every expert, one after another. */
struct factor_stack {
	enum dtype dtype;
	uint32_t length, padded_length; /* These count A's inputs or B's outputs. */
	image_offset data;
};

/* The updates to one matrix of every expert. */
struct packed_update {
	uint32_t rank; /* This is 0 if no expert has an update. */
	bool reuses_a; /* This is an up matrix, whose A is its gate's. */
	struct factor_stack a, b;
	image_offset factors; /* This has a float for each expert, which is 0 if that has no update. */
};

static inline size_t factor_size(const struct factor_stack *stack, uint32_t rank)
{
	return (size_t)rank * stack->padded_length * dtype_size(stack->dtype);
}

/* One expert's update, for some rows. */
struct low_rank_product {
	const struct packed_update *update;
	const char *a, *b;
	float factor;
	uint32_t rows;
	float *const *low_ranks; /* Each row has `rank` floats here, which are A times its input. */
};
