/* A Hugging Face checkpoint folder, seen as a list of layer descriptions. */
#pragma once

#include <stddef.h>

#include "kernels/layer.h"

struct checkpoint;
struct model_config;

struct checkpoint_layer {
	struct layer_desc desc;
	uint64_t fingerprint;		    /* of the layer's tensor headers and fixed samples of their bytes */
	uint64_t bytes;			    /* of its tensors on disk */
	uint64_t resident_bytes;	    /* an estimate of what a back end will keep */
	const char *format, *shared_format; /* of the routed and the shared experts, as experts_format() gives them */
};

enum layer_mode {
	LAYER_EXACT,
	LAYER_QUANTIZED_ACTIVATIONS, /* each matrix rounds its input as the checkpoint says, or else as
					allow_integer_inputs does */
	LAYER_HEADERS_ONLY, /* reads nothing but the fingerprint's samples: every vector is zero, so it is not for
			       loading */
};

/* Reads config.json and the tensor headers, and no weights. `name` is a folder or a hub id. */
int checkpoint_open(const char *name, struct checkpoint **ret, struct error *err);
void checkpoint_close(struct checkpoint *checkpoint);

const char *checkpoint_folder(const struct checkpoint *checkpoint);
const struct model_config *checkpoint_config(const struct checkpoint *checkpoint);

/* The model_type. */
const char *checkpoint_family(const struct checkpoint *checkpoint);

/* The model's own numbers for its MoE layers, ascending. There is at least one. */
const uint32_t *checkpoint_layer_numbers(const struct checkpoint *checkpoint, size_t *ret_count);

/* Checks every tensor of a layer and describes it. Weights are read only when a back end asks for them. Close the layer
 * before the checkpoint. */
int checkpoint_layer_open_as(struct checkpoint *checkpoint, uint32_t number, enum layer_mode mode,
			     struct checkpoint_layer **ret, struct error *err);
void checkpoint_layer_close(struct checkpoint_layer *layer);

/* Reads samples of every tensor of every expert, and hashes them with the rules of the layer's arithmetic. The result
 * is never 0, and is the same in every mode. */
int checkpoint_layer_identity(const struct checkpoint_layer *layer, uint64_t *ret, struct error *err);

static inline int checkpoint_layer_open(struct checkpoint *checkpoint, uint32_t number, struct checkpoint_layer **ret,
					struct error *err)
{
	return checkpoint_layer_open_as(checkpoint, number, LAYER_EXACT, ret, err);
}
