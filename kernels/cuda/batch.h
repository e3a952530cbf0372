/* Runs one batch through a layer: a few launches and one wait. */
#pragma once

#include "kernels/cuda/launches.h"

/* Fails unless the scratch memory is large enough for the layer. */
int cuda_scratch_check(const struct cuda_scratch *scratch, const struct scratch_layout *layout, struct error *err);

/* Describes the batch for its kernels, before its first stage. That takes an upload, which no graph may capture, only
 * if it has over PARAMETER_SEGMENTS segments, or one whose rows differ in their adapter. `plan` is NULL for the
 * planner's choice; all plans of a tactic give the same bits. */
int cuda_batch_begin(struct cuda_batch *b, const struct gpu *gpu, const struct cuda_scratch *scratch,
		     struct batch *given, const struct plan *plan, struct error *err);

/* This is context_ops.enqueue(). */
int cuda_batch_enqueue(struct cuda_batch *b, unsigned stages, struct error *err);

/* A segment's part of the pinned scratch memory, with an element or a row for each chunk of its rows. */
struct health_chunks {
	uint32_t count;
	const uint32_t *scored;
	const double *squared_logsumexp;
	float *probability;
};

/* `index` is into b->segments. */
struct health_chunks cuda_batch_health(const struct cuda_batch *b, size_t index);

/* Completes the segments' results, once STAGE_FINISH has run. */
void cuda_batch_collect(const struct cuda_batch *b);

/* Does all of that and waits, for a layer from cuda_layer_load(). After a failure, call cuda_scratch_clear(). */
int cuda_batch_run(const struct gpu *gpu, const struct cuda_scratch *scratch, const struct cuda_layer *layer,
		   struct segment *segments, size_t n_segments, const struct plan *plan, struct error *err);
