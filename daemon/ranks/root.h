/* Rank 0's state. sharded.c loads weights with it, and exchange.c runs batches. */
#pragma once

#include "daemon/ranks/share.h"

/* What one rank holds of a layer or an adapter. */
struct rank_handle {
	void *handle; /* The rank's own handle; NULL if it holds no part. */
	uint64_t bytes;
};

/* The dense part of a layer is all but its routed experts. Rank 0 holds it, in the image that the caller supplied. */
struct sharded_layer {
	struct backend_layer base;
	struct backend_layer *dense;
	bool changes_inputs;	/* A norm or a projection lies between x and the routed experts. */
	uint16_t *owners;	/* The group of ranks that holds each expert. */
	int32_t *local_ids;	/* Each expert's number within its group. */
	uint64_t share_scratch; /* Bytes of scratch memory that rank 0's share needs. */
	uint64_t other_scratch; /* The most scratch memory that any other rank needs. */
	struct rank_handle handles[];
};

struct sharded_adapter {
	struct backend_adapter base;
	struct backend_adapter *dense;
	bool updates_dense;
	struct rank_handle handles[];
};

struct root {
	struct backend base;
	struct link *link;
	struct rank_grid grid;
	uint32_t n_ranks, max_rows;
	struct backend *dense;
	struct rank_share share;
	struct rank_stats *stats; /* An entry for each rank, as in `calls`. */
	struct rank_call *calls;
	bool has_context;
};

static inline uint32_t root_wave_rows(const struct root *root)
{
	return MIN(root->max_rows, WAVE_ROWS);
}

/* Rank 0 holds the rows that all ranks together get in a wave. */
static inline struct wave_layout root_wave_layout(const struct root *root, const struct layer_sizes *sizes)
{
	const uint64_t rows = (uint64_t)root_wave_rows(root) * MIN(root->n_ranks, sizes->top_k * root->grid.slices);

	return wave_layout(MAX(rows, root->n_ranks), sizes->expert_hidden);
}

/* Records a rank's failure in *first, with the rank's name, unless there is one already. A fatal failure replaces one
 * that is not. */
static inline void root_note_failure(const struct root *root, uint32_t rank, const struct error *failure,
				     struct error *first)
{
	if (failure->code == 0 || (first->code && (failure->code != -ENOTRECOVERABLE || first->code == failure->code)))
		return;
	*first = *failure;
	if (rank)
		error_prefix(first, "rank %u on %s", rank, root->stats[rank].host);
}

/* Opens the sharded back end's context. There can be only one, since each of the other ranks runs one batch at a
 * time. */
int exchange_open(struct backend *backend, struct context **ret, struct error *err);
