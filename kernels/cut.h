/* Presents one rank's part of the routed experts as a layer of its own, for the experts operation alone. */
#pragma once

#include "common/pool.h"
#include "kernels/layer.h"

/* Experts are dealt out to groups of ranks, and a group's ranks each take a slice of their width. A rank's number is
 * group * slices + slice. */
struct rank_grid {
	uint32_t groups, slices;
};

struct cut {
	uint32_t count, *experts; /* which of the layer's, ascending; perhaps none */
	uint32_t first, width;	  /* of the down matrices' columns */
	uint32_t whole_width;
	uint32_t *neurons; /* [count][width]: the rows of gate and up that feed those; NULL if from `first` on */
};

/* owners[expert] is a group. The description has been checked. Call cut_free() whatever the result. */
int cut_plan(struct cut *cut, const struct layer_desc *desc, const uint16_t *owners, struct rank_grid grid,
	     uint32_t rank, struct error *err);
void cut_free(struct cut *cut);

/* For a cut with experts. The results point into the pool, and refer to their originals. */
int cut_layer(const struct cut *cut, const struct layer_desc *whole, struct pool *pool, struct layer_desc *ret,
	      struct error *err);
int cut_adapter(const struct cut *cut, const struct adapter_desc *whole, struct pool *pool, struct adapter_desc *ret,
		struct error *err);
