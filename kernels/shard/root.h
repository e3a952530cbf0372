/* Rank 0's state, which backend.c sets up and exchange.c runs batches on. */
#pragma once

#include "kernels/check.h"
#include "kernels/shard/share.h"

/* What one rank holds of a layer or an adapter. */
struct holder {
	void *handle; /* NULL for nothing */
	uint64_t bytes;
};

struct sharded_layer {
	struct backend_layer base;
	struct backend_layer *trunk;
	struct layer_sizes sizes;
	uint32_t top_k;
	bool changes_inputs; /* between x and the routed experts */
	uint16_t *owners;    /* [experts]: the group */
	int32_t *local_ids;  /* [experts]: within it */
	struct stage *stage; /* for two waves' inputs and sums, each of wave_capacity() rows */
	struct holder holders[];
};

struct sharded_adapter {
	struct backend_adapter base;
	struct backend_adapter *trunk; /* NULL unless it updates the shared expert */
	struct holder holders[];
};

struct root {
	struct backend base;
	struct link *link;
	struct rank_grid grid;
	uint32_t n_ranks, max_rows;
	struct backend *trunk;
	struct share share;
	struct stages stages;
	struct rank_stats *stats; /* [n_ranks] */
	struct errand *errands;	  /* [n_ranks] */

	/* Of the batch that is running. The trunk gets copies of its segments, with adapters of its own. */
	const struct sharded_layer *layer;
	const struct segment *given;
	struct segment segments[BATCH_MAX_SEGMENTS];
	const struct backend_adapter **trunk_adapters; /* [max_rows] */
	struct exchange exchange;
	struct courier *courier;
};

static inline uint32_t root_wave_rows(const struct root *root)
{
	return MIN(root->max_rows, WAVE_ROWS);
}

/* The most rows that all ranks together get in one wave. */
static inline uint64_t wave_capacity(const struct root *root, uint32_t top_k)
{
	return MAX((uint64_t)root_wave_rows(root) * MIN(root->n_ranks, top_k * root->grid.slices), root->n_ranks);
}

static inline struct stage_layout root_stage_layout(const struct root *root, uint32_t top_k, uint32_t expert_hidden)
{
	return stage_layout(wave_capacity(root, top_k), expert_hidden);
}

/* Needs the trunk. */
int courier_open(struct root *root, struct error *err);
void courier_close(struct root *root);

/* For struct exchange. */
int courier_run(struct exchange *exchange, const struct routed_batch *batch, struct error *err);

/* Keeps the first failure, or a later one that is fatal, and says whose it is. */
void root_note_failure(const struct root *root, uint32_t rank, const struct error *failure, struct error *first);
