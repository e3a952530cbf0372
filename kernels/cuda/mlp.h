/* The launches that take tokens through matrices: transforms, adapters and GEMMs. */
#pragma once

#include "kernels/cuda/launches.h"

/* Who passes through a projection: the sorted slots, or each row of OP_LAYER. */
struct places {
	struct token_list tokens;
	const struct slot *slots; /* NULL for rows */
	uint32_t count;		  /* of either */
	enum gemm_tile tile;
	const struct token_pool *pool;
	struct tile_queue queue; /* of slots */
};

/* The routed experts for slots, and the shared one for rows. */
void launch_mlp(struct cuda_batch *b, const struct places *places, const struct mlp_weights *mlp,
		struct row_buffer from, struct row_buffer to);

/* One matrix, with no adapter and no activation. */
void launch_projection(struct cuda_batch *b, const struct places *places, const struct projection *projection,
		       struct row_buffer from, struct row_buffer to);
