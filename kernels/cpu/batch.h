/* Runs one batch through one layer, on scratch memory that the caller provides. */
#pragma once

#include "kernels/cpu/layer.h"

/* The most that a batch's rows and slots may add up to: they are counted in 32 bits. */
#define BATCH_MAX_ENTRIES INT32_MAX

struct batch_size batch_measure(const struct segment *segments, size_t n_segments);

/* A batch that does not fit the scratch memory fails before it has touched anything. Only a trunk needs the exchange.
 */
int batch_run(const struct cpu_layer *layer, struct segment *segments, size_t n_segments, struct team *team,
	      struct arena scratch, struct exchange *exchange, struct error *err);
