/* The loader turns a Hugging Face checkpoint or a GGUF into layer descriptions, and a PEFT LoRA adapter into updates to
 * them.
 *
 * The headers in this folder are the library's whole interface. Those in its subfolders are private. */
#pragma once

#include <stddef.h>

#include "common/file.h"
#include "kernels/layer.h"

#define CHECKPOINT_MAX_LAYERS 1024
#define ADAPTER_NAME_SIZE 128
#define GGUF_FAMILY_PREFIX "gguf:"

/* ---- Checkpoints ---- */

struct checkpoint;

/* Finds the folder or file that a path or a hub id stands for, as checkpoint_open() and adapter_open() do. Release
 * *ret_path with free(). */
int checkpoint_locate(const char *name, char **ret_path, struct error *err);

/* Reads the config and the tensor headers, and no weights. `name` is a folder, a GGUF file or a hub id. */
int checkpoint_open(const char *name, struct checkpoint **ret, struct error *err);
void checkpoint_close(struct checkpoint *checkpoint);

/* Returns the path of the folder, or of a GGUF's first file. */
const char *checkpoint_folder(const struct checkpoint *checkpoint);

/* Returns a number that changes when a checkpoint or an adapter changes on disk, without reading either. It is a hash
 * of the inode, size and modification time of each JSON, safetensors or GGUF file, down to three subfolders deep and
 * through links. It is 0 if the files cannot be listed. */
uint64_t checkpoint_files_hash(const char *name);

/* ---- Configs ---- */

/* What config.json says about a model's MoE layers. A config owns no memory and no files, so a copy of its
 * model_config_size bytes stays valid within this process after the checkpoint is closed. */
struct model_config;
extern const size_t model_config_size;

const struct model_config *checkpoint_config(const struct checkpoint *checkpoint);

/* Returns NULL if memory is short. Release the copy with free(). */
struct model_config *model_config_copy(const struct model_config *config);

/* Returns the model_type, as the config spells it, or GGUF_FAMILY_PREFIX and a GGUF's architecture. */
const char *model_config_family(const struct model_config *config);
bool model_config_is_gguf(const struct model_config *config);

/* Returns the model's own numbers for its MoE layers, in ascending order. There is at least one. */
const uint32_t *model_config_layers(const struct model_config *config, size_t *ret_count);

/* Counts dense layers too, but not those for multi-token prediction, which are numbered from this count up. */
uint32_t model_config_layer_count(const struct model_config *config);

/* ---- Layers ---- */

enum layer_mode {
	LAYER_EXACT,
	/* Each matrix rounds its input as the checkpoint says, or else as layer_desc.allow_integer_inputs does. */
	LAYER_QUANTIZED_ACTIVATIONS,
	/* BF16 matrices may round their inputs, as layer_desc.allow_bf16_inputs says. The others are exact. */
	LAYER_BF16_ACTIVATIONS,
	/* Only the fingerprint's samples are read. Every vector is zero, so a back end must not load the layer. */
	LAYER_HEADERS_ONLY,
};

struct checkpoint_layer {
	struct layer_desc desc;
	uint64_t fingerprint;	 /* a hash of the layer's tensor headers and of fixed samples of their bytes */
	uint64_t bytes;		 /* the size of its tensors on disk */
	uint64_t resident_bytes; /* an estimate of the memory that a back end will keep */

	/* The formats of the routed and of the shared experts: "BF16", "F16", "F32", "FP8", "INT8", "INT4", "MXFP4" or
	 * "NVFP4"; "mixed" if their matrices differ; NULL if there are no such experts. A GGUF gives the names of
	 * its types, such as "Q8_0" or "Q4_K+Q6_K". The text is valid until the layer is closed. */
	const char *format, *shared_format;
};

/* Checks every tensor of a layer and describes it. Weights are read only when a back end asks for them. Close the layer
 * before the checkpoint. */
int checkpoint_layer_open_as(struct checkpoint *checkpoint, uint32_t number, enum layer_mode mode,
			     struct checkpoint_layer **ret, struct error *err);
void checkpoint_layer_close(struct checkpoint_layer *layer);

/* Reads samples of every tensor of every expert, and hashes them with the rules of the layer's arithmetic. The result
 * is never 0, and is the same in every mode. */
int checkpoint_layer_identity(const struct checkpoint_layer *layer, uint64_t *ret, struct error *err);

/* Gives the digest of common/experts_digest.h for a layer of a GGUF, and 0 for any other layer. */
int checkpoint_layer_experts_digest(const struct checkpoint_layer *layer, uint64_t *ret, struct error *err);

struct footprint {
	uint64_t weights, bytes;
};

/* The size of a layer's matrices in memory, with a scale for every row. It leaves out a back end's padding and the
 * small vectors. */
struct layer_footprint {
	struct footprint router, routed;
	struct footprint dense; /* the shared expert and the latent projections, which every token goes through */
};

struct layer_footprint layer_footprint(const struct layer_desc *desc);

/* ---- What a client keeps ---- */

struct kept_tensor {
	const char *name;
	const char *path;		/* of the file that has the tensor ready for use; NULL if it is quantized */
	const struct matrices *decoded; /* one matrix of F32, if it is quantized */
};

/* Visits every tensor of a safetensors checkpoint but the routed experts'. The parts of a quantized matrix make one
 * tensor, MODULE.weight. It stops at the first error. */
typedef int remainder_visitor(void *context, const struct kept_tensor *tensor, struct error *err);
int checkpoint_visit_remainder(const struct checkpoint *checkpoint, remainder_visitor *visit, void *context,
			       struct error *err);

/* ---- Adapters ---- */

struct checkpoint_adapter {
	uint32_t rank;	      /* the largest rank among the experts' updates; 0 if the adapter changes no expert */
	uint64_t bytes;	      /* the size of the experts' updates on disk */
	uint64_t fingerprint; /* a hash of every tensor's header, of a few samples, and of the updates' scale factors */
	uint64_t identity;    /* a hash of samples of every expert's updates, and of their scale factors; never 0 */

	/* The name of a tensor that updates another part of a MoE block, such as the router; empty if there is none. */
	char unapplied[ADAPTER_NAME_SIZE];
};

/* Checks the adapter against every MoE layer of a model, by its config and its tensor headers. `name` is a folder or a
 * hub id. */
int adapter_open(const struct model_config *model, const char *name, struct checkpoint_adapter **ret,
		 struct error *err);

/* Returns whether a model's own folder also has an adapter. transformers applies such an adapter unasked. */
bool adapter_lies_beside(const struct checkpoint *checkpoint);

/* The contents of adapter_config.json and of adapter_model.safetensors, as a client has sent them. */
struct adapter_upload_files {
	struct file_upload config, weights;
};

/* Does the same without opening any path, and limits the time and memory that the files can make it spend. */
int adapter_open_upload(const struct model_config *model, const struct adapter_upload_files *files,
			struct checkpoint_adapter **ret, struct error *err);
void adapter_close(struct checkpoint_adapter *adapter);

/* Reads a MoE layer's updates and gives them to `use`, unless the layer has none. */
int adapter_read_layer(const struct checkpoint_adapter *adapter, uint32_t number, adapter_user *use, void *context,
		       struct error *err);
