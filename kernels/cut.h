/* A cut is one MPI rank's part of a layer's routed experts. It is presented as a layer of its own, which serves only
 * the experts operation. */
#pragma once

#include "common/pool.h"
#include "kernels/layer.h"

/* Experts are dealt out to groups of ranks, and a group's ranks each take a slice of their width. A rank's number is
 * group * slices + slice. */
struct rank_grid {
	uint32_t groups, slices;
};

struct cut {
	uint32_t count, *experts; /* Ids of the rank's experts in the whole layer, ascending; there may be none. */
	uint32_t first, width;	  /* The rank's range of the down matrices' columns. */
	uint32_t whole_width;
	/* The [count][width] rows of the gate and up matrices that feed those columns; NULL if they are simply the
	 * `width` rows from `first` on. */
	uint32_t *neurons;
};

/* Works out a rank's cut of a description that has been checked. owners[expert] is the group that holds the expert.
 * Call cut_free() whatever the result. */
int cut_plan(struct cut *cut, const struct layer_desc *desc, const uint16_t *owners, struct rank_grid grid,
	     uint32_t rank, struct error *err);
void cut_free(struct cut *cut);

/* These describe the cut's part of a layer and of an adapter. The cut must have at least one expert. The results point
 * into the pool and into `whole`, so both must outlive them. */
int cut_layer(const struct cut *cut, const struct layer_desc *whole, struct pool *pool, struct layer_desc *ret,
	      struct error *err);
int cut_adapter(const struct cut *cut, const struct adapter_desc *whole, struct pool *pool, struct adapter_desc *ret,
		struct error *err);
