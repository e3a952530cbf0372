/* The tensors of one layer's MoE block, in a model or an adapter. Each must be taken by name, so that none is ignored
 * without notice. Names are relative to the block. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/config/model_config.h"
#include "checkpoint/container/shards.h"
#include "common/pool.h"

struct layer_block {
	const struct model_config *config;
	const struct schemes *schemes; /* It starts with none. */
	uint32_t number;
	const char *path;	   /* the file that an error about a missing tensor names */
	struct tensor_name prefix; /* "model.layers.3.mlp." */
	struct tensor_list tensors;
	bool has_members; /* the block is the layer itself, so only the family's members count */
	bool *taken;	  /* a flag for each of `tensors` */
	enum layer_mode mode;
	struct pool pool; /* holds all that a description of the block points to */

	/* Readers note here how they took the tensors, since that is a part of the identity. */
	bool uses_scheme[MAX_SCHEMES]; /* a flag for each of the config's schemes */
	bool flips_updates;	       /* in a fused adapter, B A is the transpose of the update */
	uint32_t grouped_roles;	       /* there, a bit for each role whose B keeps an expert's columns together */
};

/* `root` is what precedes the model's own names: "" in a model, and ADAPTER_ROOT in an adapter. */
struct tensor_name block_prefix(const char *root, const char *stack, uint32_t number, const char *block);
int block_open(struct layer_block *block, const struct model_config *config, const struct shards *shards,
	       const char *root, uint32_t number, enum layer_mode mode, struct error *err);

/* Makes a block of all the tensors of a checkpoint, with no prefix. */
int block_open_all(struct layer_block *block, const struct model_config *config, const struct shards *shards,
		   struct error *err);

/* Passes on the `result` of describing the block, unless the index and the files disagree on a tensor that matters. */
int block_check_index(const struct layer_block *block, const struct shards *shards, int result, struct error *err);

/* Does nothing to a block that is closed already, or that failed to open. */
void block_close(struct layer_block *block);

/* Returns NULL if the tensor is absent, or the name is NULL. */
const struct tensor *block_find(const struct layer_block *block, const char *name);

/* Returns the first of the names for which the block has any tensor. If it has none, returns the first name. */
const char *block_choose(const struct layer_block *block, const choices names);

/* Returns the first of the modules under which the block has any tensor. If it has none, returns the first. */
const char *block_choose_module(const struct layer_block *block, const choices modules);

/* Returns any tensor that is a part of the weight, quantized or not, or else NULL. */
const struct tensor *block_find_part(const struct layer_block *block, const char *weight);

/* Whether a name within a block is that of a tensor of one numbered expert. Fingerprints depend on the answer. */
bool belongs_to_one_expert(const char *name);

/* These two write an error about a tensor, and return its code. */
int block_missing(const struct layer_block *block, const char *name, struct error *err);
int tensor_refuse(const struct tensor *tensor, int code, struct error *err, const char *format, ...)
	__attribute__((format(printf, 4, 5)));

int tensor_check_shape(const struct tensor *tensor, struct tensor_shape shape, struct error *err);

/* Refuses a GGUF tensor that is neither of floats nor of a quantized type that is served. */
int tensor_check_gguf_type(const struct tensor *tensor, struct error *err);

/* Checks a shape, but ignores axes of size 1: exporters differ in whether they keep them. */
int tensor_check_extent(const struct tensor *tensor, struct tensor_shape shape, struct error *err);

/* Marks a tensor as used. It does nothing with NULL. */
void block_take(struct layer_block *block, const struct tensor *tensor);
bool block_has_taken(const struct layer_block *block, const struct tensor *tensor);

/* These take a tensor of floats, or of I32 or I64 saturated to 32 bits, and read it into the pool. */
int block_read_floats(struct layer_block *block, const char *name, struct tensor_shape shape, float **ret,
		      struct error *err);
int block_read_integers(struct layer_block *block, const char *name, struct tensor_shape shape, int32_t **ret,
			struct error *err);

int block_check_all_taken(const struct layer_block *block, struct error *err);
