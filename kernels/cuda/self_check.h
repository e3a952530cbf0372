/* Proves, on this very GPU and driver, that the kernels agree with the CPU back end. */
#pragma once

#include "kernels/cuda/gpu.h"

/* A model's layers use the same kernels, so only its first pays. Starts zeroed. */
struct checked {
	/* For floats, there is a bit for each kind of router that has passed, and for codes one for each scaling. */
	uint32_t passed[TACTIC_COUNT][LAYOUT_COUNT];
};

/* Runs each kernel that such a layer needs on a small made-up one. Returns -EIO, and says what differed, on a mismatch.
 */
int cuda_self_check(struct checked *checked, const struct gpu *gpu, const struct shape *shape, enum router_score score,
		    enum tactic tactic, struct error *err);
