/* Where a batch keeps its arrays in scratch memory. One function places them, and sizes the memory at load. It sees a
 * layer only as a struct scratch_shape, which is the same before and after the weights are read. */
#pragma once

#include "kernels/arena.h"
#include "kernels/check.h"

struct batch;

struct scratch_shape {
	struct layer_sizes sizes;
	uint32_t latent;
	bool is_trunk;
	bool router_norm, routed_norm, shared_norm; /* Each says whether that part normalises its input. */
};

struct batch_size {
	uint64_t segments, rows, slots;
	uint64_t logit_rows; /* rows whose logits are wanted */
};

struct scratch_shape scratch_shape_of(const struct layer_desc *desc);

/* Points the batch's arrays into the arena. No array shrinks when a number in `size` or `threads` grows. */
void scratch_place(struct batch *batch, const struct scratch_shape *shape, struct batch_size size, uint32_t threads,
		   struct arena *arena);

/* Returns the bytes that scratch_place() takes. */
uint64_t scratch_size(const struct scratch_shape *shape, struct batch_size size, uint32_t threads);

/* A row's x is later overwritten by the routed experts' sum, which may be the longer. */
static inline uint32_t scratch_x_length(const struct scratch_shape *shape)
{
	return MAX(shape->sizes.hidden, shape->latent);
}
