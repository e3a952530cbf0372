/* Runs one batch through a layer: one small upload, a few launches and one wait. */
#pragma once

#include "kernels/cuda/scratch.h"
#include "kernels/cuda/weights.h"

/* Shared by all layers, each of which lays it out in its own way. No batch reads what an earlier one left. */
struct scratch {
	CUdeviceptr device;
	struct pinned pinned;
	uint64_t device_bytes, pinned_bytes;
};

struct cuda_layer {
	struct backend_layer base;
	struct weights weights;
	struct scratch_layout layout;
	uint64_t largest_checked;  /* The most rows plus slots of any batch that has left the guards intact. */
	struct exchange *exchange; /* of a trunk */
	_Atomic(enum tactic) tactics[TACTIC_RANGES];
};

/* Checks the layer, and fills in all of it but the weights, of which it sets only the shape. */
int cuda_layer_plan(struct cuda_layer *layer, const struct layer_desc *desc, uint32_t max_rows, struct error *err);

/* Loads a planned layer's weights. Release them with cuda_weights_free(&layer->weights). */
int cuda_layer_fill(struct cuda_layer *layer, const struct gpu *gpu, const struct layer_desc *desc, struct error *err);

/* Allocates the sizes that *scratch holds. A failure leaves nothing to free. */
int cuda_scratch_alloc(struct scratch *scratch, struct error *err);
void cuda_scratch_free(const struct scratch *scratch);

/* All three, for a layer with a scratch of its own. */
int cuda_layer_load(struct cuda_layer *layer, const struct gpu *gpu, struct scratch *scratch,
		    const struct layer_desc *desc, uint32_t max_rows, struct error *err);

/* Even while a batch runs. */
void cuda_layer_use(struct cuda_layer *layer, struct tactic_choice choice);

/* Fails unless the scratch memory is large enough for the layer. */
int cuda_scratch_check(const struct scratch *scratch, const struct scratch_layout *layout, struct error *err);

/* As backend_ops.run(). `plan` is NULL for the planner's choice; all plans of a tactic give the same bits. */
int cuda_batch_run(const struct gpu *gpu, const struct scratch *scratch, const struct cuda_layer *layer,
		   struct segment *segments, size_t n_segments, const struct plan *plan, struct error *err);
