/* A checkpoint on the CPU back end of this process, to time the kernels without the socket. Python calls it too. */
#pragma once

#include <stdint.h>

#include "common/error.h"

struct in_process;

/* Loads every MoE layer, with a thread for each core. `activations` is "quantized" or "bf16", and is otherwise taken as
 * "exact". */
int in_process_open(const char *checkpoint, const char *activations, uint32_t max_rows, struct in_process **ret,
		    struct error *err);
void in_process_close(struct in_process *model);

const char *in_process_describe(const struct in_process *model);

/* Returns the size of one routed expert's matrices. */
uint64_t in_process_expert_bytes(const struct in_process *model);

/* Runs the experts operation on dense rows. Layers are counted from 0. */
int in_process_run(struct in_process *model, uint32_t layer, uint32_t rows, uint32_t top_k, const float *x,
		   const int32_t *ids, const float *weights, float *y, struct error *err);
