/* The digest of the routed experts in a layer of a GGUF file.
 *
 * The loader computes it from the file, and the ggml back end from the tensors that llama.cpp hands over, so it covers
 * only what both of them see. The daemon and the back end may be of different releases, so it cannot change. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/error.h"

enum experts_matrix {
	EXPERTS_GATE,
	EXPERTS_UP,
	EXPERTS_GATE_UP,
	EXPERTS_DOWN,
	N_EXPERTS_MATRICES,
};

enum experts_part {
	EXPERTS_WEIGHT,
	EXPERTS_BIAS,
	EXPERTS_SCALE,
	N_EXPERTS_PARTS,
};

/* What a name such as "blk.3.ffn_up_exps.weight" says. */
struct experts_name {
	uint32_t layer;
	enum experts_matrix matrix;
	enum experts_part part;
};

/* Returns false for the name of any other tensor. */
bool experts_name_parse(const char *text, struct experts_name *ret);

/* A reader copies a range of a tensor's bytes. */
typedef int experts_reader(const void *source, uint64_t offset, size_t size, void *out, struct error *err);

struct experts_tensor {
	struct experts_name name;
	uint32_t type;	  /* GGUF's number for the type */
	uint64_t dims[3]; /* in GGUF's order, so a weight's are columns, rows and experts; 1 beyond the rank */
	uint64_t size;	  /* in bytes */
	experts_reader *read;
	const void *source;
};

/* Adds a tensor to a digest that starts as 0. The order of the tensors does not matter, and the result is never 0.
 * Biases and scales are read whole, and weights at a few places in every expert. */
int experts_digest_add(uint64_t *digest, const struct experts_tensor *tensor, struct error *err);
