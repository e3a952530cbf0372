/* Finds out whether a batch's kernels wrote past an array in scratch memory. Layers share that memory and lay it out
 * differently, so the guards are filled before each batch that is to be checked. That takes two calls to the driver for
 * each array, which is why not every batch is. */
#pragma once

#include "kernels/cuda/batch.h"

int guards_fill(const struct gpu *gpu, const struct cuda_scratch *scratch, const struct scratch_layout *at,
		struct error *err);

/* Queues copies of the device's guards, before another batch can lay the memory out anew. */
int guards_fetch(const struct gpu *gpu, const struct cuda_scratch *scratch, const struct scratch_layout *at,
		 struct error *err);

/* Call this once those have arrived. It returns -EOVERFLOW if a guard has changed. */
int guards_check(const struct cuda_scratch *scratch, const struct scratch_layout *at, struct error *err);
