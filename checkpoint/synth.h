/* Writes a checkpoint with random MoE layers and nothing else, or a random adapter for such a model. */
#pragma once

#include "checkpoint/checkpoint.h"

struct synth_options {
	const char *shape;  /* a name such as "tiny" or "qwen3-30b", or FAMILY:H,I,E,K */
	const char *format; /* a name such as "bf16" or "mxfp4", or for a GGUF "Q8_0" or "Q4_K_M" */
	uint32_t layers;    /* from 1 to CHECKPOINT_MAX_LAYERS */
	uint32_t seed;
	uint32_t lora_rank; /* 0 writes the model; any other rank writes an adapter for it */
};

struct synth_result {
	const char *family, *format; /* their usual spellings, as static text */
	struct layer_desc layer;     /* the sizes of each layer, without weights */
	uint64_t bytes;		     /* the size of the tensors */
};

/* Writes a GGUF if the path ends in .gguf, and otherwise a folder. It makes folders if need be. It replaces a
 * checkpoint there only if this function wrote it. */
int synth_write(const char *path, const struct synth_options *options, struct synth_result *ret, struct error *err);
