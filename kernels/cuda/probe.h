/* The made-up layer of the self-check. It has a use for every kernel. No size fills its last tile, except where a
 * row must be whole supergroups. */
#pragma once

#include "kernels/cuda/params.h"

#define PROBE_HIDDEN 520		  /* nine tiles of K wrap the deepest pipeline of the mma.sync kernels */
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

/* Which kernels and loops the layer is to use. */
struct probe_choice {
	enum layout layout;
	enum scaling scaling;
	enum router_score score;
	bool wide_router; /* as in struct shape */
	bool uniform;	  /* as in struct device_matrix */
	bool rounds_down; /* The down matrix has LAYOUT_FP8 too. No tolerance is then both fair and strict. */
};

/* *probe starts zeroed. */
void probe_describe(struct probe_layer *probe, struct probe_choice choice);
