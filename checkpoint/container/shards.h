/* The tensors of a checkpoint as one list, whichever files hold them. */
#pragma once

#include "checkpoint/container/gguf.h"

#define WEIGHTS_FILE "model.safetensors"
#define WEIGHTS_INDEX_FILE "model.safetensors.index.json"

/* Consecutive entries of a list that is sorted by name. */
struct tensor_list {
	const struct tensor **items;
	size_t count;
};

/* A tensor on which the index and the files disagree. That matters only if the tensor is needed. */
struct dispute {
	char *name;
	const struct file *file;  /* the one that the index names, or the first that has the tensor */
	const struct file *other; /* NULL if `file` lacks the tensor; else a second one that has it */
};

struct shards {
	char *path; /* the index or the first file, which an error about a missing tensor names */
	struct safetensors **files;
	size_t n_files;
	struct gguf *gguf; /* holds the files instead, if they are GGUF */
	struct tensor_list tensors;
	struct dispute *disputes;
	size_t n_disputes;
};

int dispute_refuse(const struct dispute *dispute, struct error *err);

/* Returns whether a folder has the safetensors file, or the index, that shards_open() looks for. */
bool has_shards(const char *folder);

/* *shards starts zeroed, and must be closed whatever the result. In shards_open(), `name` is that of the weights or of
 * their index, or else empty. */
int shards_open(struct shards *shards, const char *folder, const char *name, struct error *err);
int shards_open_file(struct shards *shards, const char *folder, const char *name, struct error *err);
int shards_open_upload(struct shards *shards, const char *name, struct file_upload upload, struct error *err);
int shards_open_gguf(struct shards *shards, const char *path, struct error *err);
void shards_close(struct shards *shards);

/* Returns the tensors whose names start with `prefix`, in logarithmic time. A tensor of that very name comes first. */
struct tensor_list tensors_under(struct tensor_list list, const char *prefix);

/* Returns NULL if there is no such tensor. */
const struct tensor *tensors_find(struct tensor_list list, const char *name);

/* Puts the list in the order of names, which the lookups need. */
void tensors_sort(struct tensor_list list);
