/* The made-up layer of the self-check. It has a use for every kernel, and no size that fills its last tile. */
#pragma once

#include "kernels/cuda/params.h"

#define PROBE_HIDDEN 515 /* nine tiles of K wrap the deepest pipeline of the mma.sync kernels */
#define PROBE_EXPERTS 6
#define PROBE_TOP_K 2

/* It points into itself. */
struct probe_layer {
	struct layer_desc desc;
	struct adapter_desc adapter;
	struct quantization quantization[PROBE_EXPERTS], down_quantization[PROBE_EXPERTS];
	float noise[(PROBE_EXPERTS + 1) * PROBE_HIDDEN]; /* the biases and the shared gate are windows into this */
	float ones[PROBE_HIDDEN];
};

/* *probe starts zeroed. */
void probe_describe(struct probe_layer *probe, enum layout layout, enum router_score score);

/* From -1 to 1, in steps that BF16 and F16 both hold exactly. */
float probe_noise(uint32_t seed, uint32_t index);
