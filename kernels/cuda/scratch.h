/* Where a layer keeps what in scratch memory. Like the plan, it needs no GPU. */
#pragma once

#include "kernels/cuda/plan.h"

/* Each array is followed by a guard of this many bytes, which nothing may write. */
#define SCRATCH_GUARD_BYTES 256
#define SCRATCH_MAX_ARRAYS 36

/* There is a count for each expert, and then one for the blocks of moe_route. */
#define SCRATCH_COUNTS_BYTES sizeof(uint32_t[LAYER_MAX_EXPERTS + 1])

/* An array that the layer does not need has 0 bytes. */
struct scratch_array {
	uint64_t offset, bytes;
};

/* These become a struct row_buffer. */
struct row_arrays {
	struct scratch_array exact, narrow;
};

/* What an MLP keeps for each place. Tiles are not padded, so a place for each slot is enough under any routing. */
struct token_pool {
	struct scratch_array transformed, input_scales, shrunk;
	struct row_arrays activations;
};

/* One of the two allocations, and the offsets of the guards in it. */
struct scratch_region {
	uint64_t bytes;
	uint32_t n_guards;
	uint64_t guards[SCRATCH_MAX_ARRAYS];
};

struct scratch_layout {
	uint32_t max_rows, max_slots;
	struct scratch_region device, pinned;

	/* The counts are zero between batches, so all layers have them in the same place: first on the device. */
	struct scratch_array counts;

	/* These have the segments of a batch that uploads them, and right after those the rows' adapters. The second is
	 * pinned. */
	struct scratch_array upload, host_upload;

	/* These are on the device. */
	struct scratch_array slots, place_rows, tiles, queue_head, finished, logits;
	struct scratch_array span_arrivals, activation_scales; /* if the first GEMM can round its output */
	struct row_arrays x, normed, expert_x, routed, shared; /* by row */
	struct token_pool routed_pool, shared_pool;	       /* apart, since the two run side by side */
	struct row_arrays results;			       /* by place */

	/* These are pinned. Only a layer that does not hold its routed experts has the first, and the last receives a
	 * copy of the device's guards. */
	struct scratch_array host_slots, used_ids, scored, squared_logsumexp, probability, host_logits, device_guards;
};

/* The layout gives both the sizes to allocate and the places to use. Returns -ENOMEM for batches that the kernels
 * cannot address. */
int plan_scratch(const struct shape *shape, uint32_t max_rows, uint32_t slots_per_row, struct scratch_layout *ret,
		 struct error *err);
