/* The made-up layer of the self-check. It has a use for every kernel. No size fills its last tile, except where a
 * row must be whole supergroups. */
#pragma once

#include "kernels/cuda/params.h"

#define PROBE_HIDDEN 515		  /* nine tiles of K wrap the deepest pipeline of the mma.sync kernels */
#define PROBE_MAX_HIDDEN (3 * SUPERGROUP) /* LAYOUT_GGUF takes this instead. */
#define PROBE_EXPERTS 6
#define PROBE_TOP_K 2

/* It points into itself. */
struct probe_layer {
	uint32_t hidden, width;
	struct layer_desc desc;
	struct adapter_desc adapter;
	struct quantization quantization[PROBE_EXPERTS], down_quantization[PROBE_EXPERTS];
	float noise[(PROBE_EXPERTS + 1) * PROBE_MAX_HIDDEN]; /* the biases and the shared gate are windows into this */
	float ones[PROBE_MAX_HIDDEN];
};

/* *probe starts zeroed. */
void probe_describe(struct probe_layer *probe, enum layout layout, enum router_score score);
