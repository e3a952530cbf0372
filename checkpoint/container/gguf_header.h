/* Reads the header of one GGUF file: a magic number, a version, typed keys, and the names, types and places of the
 * tensors. Their bytes follow it, each at a multiple of the file's alignment. */
#pragma once

#include <json-c/json.h>

#include "checkpoint/safetensors.h"
#include "common/pool.h"

#define GGUF_MAGIC "GGUF"
#define GGUF_VERSION 3
#define GGUF_DEFAULT_ALIGNMENT 32

/* docs/models.md states these limits. */
#define GGUF_MAX_HEADER_BYTES (256 << 20)
#define GGUF_MAX_KEYS 1024
#define GGUF_MAX_TENSORS 65536
#define GGUF_MAX_RANK 4
#define GGUF_MAX_NAME 255 /* of a key or a tensor */
#define GGUF_MAX_ALIGNMENT (1 << 24)

enum gguf_value_type {
	GGUF_U8,
	GGUF_I8,
	GGUF_U16,
	GGUF_I16,
	GGUF_U32,
	GGUF_I32,
	GGUF_F32,
	GGUF_BOOL,
	GGUF_STRING,
	GGUF_ARRAY,
	GGUF_U64,
	GGUF_I64,
	GGUF_F64,
	GGUF_N_VALUE_TYPES,
};

struct gguf_header {
	struct file file;

	/* The key "a.b.c" is member "b.c" of member "a". Long strings, long arrays and arrays of strings are null. */
	json_object *keys;

	struct tensor
		*tensors; /* sorted by name; a shape lists the slowest axis first, which is the reverse of the file */
	size_t count;
	struct pool pool; /* holds the tensors and their names */
};

/* *header starts zeroed, must not move, and must be closed whatever the result. */
int gguf_header_read(struct gguf_header *header, const char *path, struct error *err);
void gguf_header_close(struct gguf_header *header);
