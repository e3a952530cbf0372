/* A layer on the GPU, and the scratch memory that it runs in. */
#pragma once

#include "common/util.h"
#include "kernels/cuda/scratch.h"
#include "kernels/cuda/weights.h"

/* Each layer lays this memory out in its own way. A batch reads nothing that an earlier one left but the counts. */
struct cuda_scratch {
	struct memory device, pinned;
};

/* Queues the clearing of the counts, which new memory needs, and so does one in which a batch did not finish. */
int cuda_scratch_clear(const struct cuda_scratch *scratch, CUstream stream, struct error *err);

struct cuda_layer {
	struct backend_layer base;
	struct weights weights;
	struct scratch_layout layout;
	_Atomic(uint64_t) largest_checked; /* The most rows plus slots of any batch that has left the guards intact. */
	_Atomic(enum tactic) tactics[TACTIC_RANGES];
};

static inline struct cuda_layer *cuda_layer_of(const struct backend_layer *layer)
{
	return container_of(layer, struct cuda_layer, base);
}

/* Checks the layer, and fills in all of a zeroed *layer but its image. */
int cuda_layer_plan(struct cuda_layer *layer, const struct layer_desc *desc, uint32_t max_rows, struct error *err);

/* This may be called while a batch runs. */
void cuda_layer_use(struct cuda_layer *layer, struct tactic_choice choice);

/* Loads a layer outside a back end, with an image and scratch memory of its own, as self-checks and trials do. Both
 * structs start zeroed, and need cuda_layer_free() even if this fails. */
int cuda_layer_load(struct cuda_layer *layer, const struct gpu *gpu, struct cuda_scratch *scratch,
		    const struct layer_desc *desc, uint32_t max_rows, struct error *err);
void cuda_layer_free(const struct cuda_layer *layer, const struct cuda_scratch *scratch);
