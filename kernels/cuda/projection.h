/* One GEMM's matrices, for every expert, packed on the GPU. */
#pragma once

#include "kernels/cuda/upload.h"

struct projection {
	image_offset matrices;	 /* This has a struct device_matrix for each expert. */
	image_offset transforms; /* This has a struct device_transform for each expert, or is 0. */
	image_offset bias;
	uint32_t parts; /* 2 for gate and up; 0 if the layer has no such projection */
	uint32_t row_tiles, k_tiles;
	uint32_t layouts;      /* a bit for each that some expert has */
	bool rounds;	       /* some transform does */
	bool transforms_alike; /* every expert's is the same */
};

/* What a projection is made from. */
struct projection_part {
	const struct matrices *stack;
	const float *bias;
};

/* Two parts must match; see gate_and_up_match(). */
struct projection upload_projection(struct uploader *up, const struct projection_part *parts, uint32_t n_parts,
				    uint32_t count, enum dtype compute);
