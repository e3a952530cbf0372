/* Runs one batch through one layer, on scratch memory that the caller provides. */
#pragma once

#include "kernels/cpu/layer.h"

/* The most that a batch's rows and slots may add up to: they are counted in 32 bits. */
#define BATCH_MAX_ENTRIES INT32_MAX

struct batch_size {
	uint64_t segments, rows, slots;
	uint64_t logit_rows; /* rows whose logits are wanted */
};

struct batch_size batch_measure(const struct segment *segments, size_t n_segments);

/* In bytes; enough for any smaller batch too. */
uint64_t batch_scratch_size(const struct cpu_layer *layer, struct batch_size size, uint32_t threads);

/* Only a trunk needs the exchange, and only that can fail. */
int batch_run(const struct cpu_layer *layer, struct segment *segments, size_t n_segments, struct team *team,
	      void *scratch, struct exchange *exchange, struct error *err);
