/* A GGUF model on disk. It is one file, or the parts NAME-00001-of-0000N.gguf to NAME-0000N-of-0000N.gguf. */
#pragma once

#include <limits.h>

#include "checkpoint/container/gguf_header.h"
#include "common/gguf_name.h"

#define GGUF_MAX_PARTS 512

struct gguf {
	size_t n_parts;
	struct gguf_header *parts[GGUF_MAX_PARTS]; /* The first has the model's keys. */
};

/* `path` names the only file or the first part. It refuses a GGUF that holds something other than a model. */
int gguf_open(const char *path, struct gguf **ret, struct error *err);
void gguf_close(struct gguf *gguf);

/* Returns whether a path is that of a GGUF file, by its suffix or else by its first bytes. */
bool is_gguf_file(const char *path);

/* What a file's name says about its place in a split model. Any other name is part 1 of 1. */
struct gguf_part_name {
	uint32_t number, count;
};

struct gguf_part_name gguf_part_name(const char *path);

/* Stores the path of another part of the same model. For a file that is not named as a part, that is its own path. */
void gguf_part_path(char out[PATH_MAX], const char *path, uint32_t number);
