/* The CPU has no queue of its own, so a batch's stages run in the thread that waits for them, with a team's help. A
 * context needs no back end: it runs any layer that was packed for its family, in any process. */
#pragma once

#include "kernels/cpu/layer.h"

/* `threads` and `lender` are as for team_create_borrowing(). */
int cpu_context_open(const struct family *family, uint32_t threads, team_lender *lender, struct context **ret,
		     struct error *err);

/* Returns the scratch memory that the layer's largest batch takes. */
uint64_t cpu_context_scratch(const struct cpu_layer *layer, uint32_t threads);
