/* Where a batch keeps its arrays in scratch memory. One function places them, and sizes the memory at load. It sees a
 * layer only as a struct array_shape, which is the same before and after the weights are read. */
#pragma once

#include "kernels/arena.h"
#include "kernels/check.h"

struct cpu_batch;

struct array_shape {
	struct layer_sizes sizes;
	uint32_t latent;
	bool router_norm, routed_norm, shared_norm; /* Each says whether that part normalises its input. */
	bool ruled_rows; /* The routed experts may share an input rule, so each row has room for its result. */
};

struct batch_counts {
	uint64_t segments, rows, slots;
	uint64_t logit_rows; /* rows whose logits are wanted */
};

struct array_shape array_shape_of(const struct layer_desc *desc);

/* Points the batch's arrays into the arena. No array shrinks when a number in `size` or `threads` grows. */
void arrays_place(struct cpu_batch *batch, const struct array_shape *shape, struct batch_counts size, uint32_t threads,
		  struct arena *arena);

/* Returns the bytes that arrays_place() takes. */
uint64_t arrays_size(const struct array_shape *shape, struct batch_counts size, uint32_t threads);

/* A row's x is later overwritten by the routed experts' sum, which may be the longer. */
static inline uint32_t arrays_x_length(const struct array_shape *shape)
{
	return MAX(shape->sizes.hidden, shape->latent);
}
