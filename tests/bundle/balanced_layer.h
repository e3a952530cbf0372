/* A made-up layer on the GPU, with inputs that give every expert the same load, and the outputs that it must give. A
 * wrong output is returned as an error. Any other failure ends the program. */
#pragma once

#include "kernels/cuda/batch.h"
#include "tests/kernels/random_layer.h"

struct balanced_layer {
	const struct gpu *gpu;
	struct layer_desc *desc;
	struct cuda_scratch scratch;
	struct cuda_layer layer;
	uint16_t *pool; /* random BF16 values: making each weight afresh would take minutes */
	uint32_t max_rows;
	struct memory x, y, ids;

	/* Each is [max_rows][hidden], in BF16. */
	uint16_t *expected_of_layer, *expected_of_experts, *fetched;
};

void balanced_layer_open(struct balanced_layer *b, const struct gpu *gpu, const struct random_layer_options *shape,
			 uint32_t max_rows, enum tactic tactic);
void balanced_layer_close(struct balanced_layer *b);

/* Works out the expected outputs in batches of `batch_rows`, and compares the first row with float64. */
int balanced_layer_learn(struct balanced_layer *b, uint32_t batch_rows, struct error *err);

/* Runs OP_LAYER or OP_EXPERTS on the first rows, and waits for it. */
void balanced_layer_run(const struct balanced_layer *b, enum op op, uint32_t rows);

/* Runs it once more over a spoiled y. Every row must have its expected bits, which are then added to *hash. */
int balanced_layer_check(struct balanced_layer *b, enum op op, uint32_t rows, uint64_t *hash, struct error *err);
