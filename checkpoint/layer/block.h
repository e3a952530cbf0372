/* The tensors of one layer's MoE block, in a model or an adapter. Each must be taken by name, so that none is ignored
 * without notice. Names are relative to the block. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "checkpoint/config/model_config.h"
#include "checkpoint/container/shards.h"
#include "checkpoint/layer/pool.h"

struct block {
	const struct model_config *config;
	const char *path;	   /* what to blame for a missing tensor */
	struct tensor_name prefix; /* "model.layers.3.mlp." */
	struct tensor_list tensors;
	bool *taken; /* for each of `tensors` */

	/* For whoever reads values to set. */
	enum layer_mode mode;
	struct pool *pool;

	/* Readers note here how they took the tensors, since that is a part of the identity. */
	bool uses_scheme[MAX_SCHEMES]; /* for each of the config's */
	bool flips_updates;	       /* in a fused adapter, B A is the transpose of the update */
};

/* `root` comes before the model's own names. */
struct tensor_name block_prefix(const char *root, const char *stack, uint32_t number, const char *block);
int block_open(struct block *block, const struct model_config *config, const struct shards *shards, const char *root,
	       uint32_t number, struct error *err);

/* Does nothing to a block that is closed already, or that failed to open. */
void block_close(struct block *block);

struct tensor_list block_under(const struct block *block, const char *start);

/* NULL if the tensor is absent, or the name is NULL. */
const struct tensor *block_find(const struct block *block, const char *name);

/* The first of the weights of which the block has any part; or else the first. */
const char *block_choose(const struct block *block, const choices names);

/* Any tensor that is a part of the weight, quantized or not; or NULL. */
const struct tensor *block_find_part(const struct block *block, const char *weight);

/* Whether a name within a block is that of a tensor of one numbered expert. Fingerprints depend on the answer. */
bool belongs_to_one_expert(const char *name);

/* These two always fail. */
int block_missing(const struct block *block, const char *name, struct error *err);
int tensor_refuse(const struct tensor *tensor, int code, struct error *err, const char *format, ...)
	__attribute__((format(printf, 4, 5)));

int tensor_check_shape(const struct tensor *tensor, struct shape shape, struct error *err);

/* The same, but axes of size 1 do not count: exporters differ in whether they keep them. */
int tensor_check_extent(const struct tensor *tensor, struct shape shape, struct error *err);

/* Does nothing with NULL. */
void block_take(struct block *block, const struct tensor *tensor);

/* These take a tensor of floats, or of I32 or I64 saturated to 32 bits, and read it into the pool. */
int block_read_floats(struct block *block, const char *name, struct shape shape, float **ret, struct error *err);
int block_read_integers(struct block *block, const char *name, struct shape shape, int32_t **ret, struct error *err);

int block_check_all_taken(const struct block *block, struct error *err);
