/* Where a layer keeps what in scratch memory. Like the plan, it needs no GPU. */
#pragma once

#include "kernels/cuda/plan.h"

#define SCRATCH_MAX_SLOTS ((uint64_t)INT32_MAX)

/* The GEMM numbers the 128-byte lines of its input with 32 bits. */
#define SCRATCH_MAX_BYTES ((uint64_t)PACK_ROW_BYTES << 32)

/* As struct row_buffer. 0 stands for a precision that is not kept. */
struct row_offsets {
	uint64_t exact, narrow;
};

/* What an MLP keeps for each place. Tiles are not padded, so a place for each slot is enough under any routing. */
struct token_pool {
	uint64_t transformed, input_scales, shrunk;
	struct row_offsets activations;
};

/* Offsets into the device and the pinned scratch memory. Both begin with what a batch uploads: the counts, which are
 * zero, then the segments, and right after those the rows' adapters. */
struct scratch_layout {
	uint64_t segments;
	uint64_t slots, place_rows, tiles, queue_head, finished, logits;
	struct row_offsets x, normed, expert_x, routed, shared; /* by row */
	struct token_pool routed_pool, shared_pool;		/* apart, since the two run side by side */
	struct row_offsets results;				/* by place */
	uint64_t device_bytes;
	uint64_t host_slots; /* of a trunk */
	uint64_t used_ids, scored, squared_logsumexp, probability, host_logits, pinned_bytes;
};

/* max_slots is at least max_rows, and at most SCRATCH_MAX_SLOTS. */
struct scratch_layout plan_scratch(const struct shape *shape, uint32_t max_rows, uint32_t max_slots);
