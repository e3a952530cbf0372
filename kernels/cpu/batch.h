/* Runs one batch through one layer, on threads and scratch memory that the caller provides. */
#pragma once

#include "kernels/cpu/stages.h"

/* The most that a batch's rows and slots may add up to: they are counted in 32 bits. */
#define BATCH_MAX_ENTRIES INT32_MAX

struct batch_counts batch_count(const struct segment *segments, size_t n_segments);

/* Lays a batch out in the scratch memory. One that does not fit fails before it has touched anything. */
int cpu_batch_begin(struct cpu_batch *batch, struct batch *given, const struct family *family, uint32_t threads,
		    struct arena scratch, struct error *err);

/* Runs the stages that are queued, with one waking of the team. */
void cpu_batch_run(struct cpu_batch *batch, struct team *team);

/* Does one move of context_ops.move_rows(). */
void move_run(const struct row_move *move, struct team *team);
