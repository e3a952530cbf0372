/* Weights for the small layers with which the back ends check themselves. They are computed as they are read. */
#pragma once

#include "kernels/matrices.h"

/* Returns a multiple of 1/128 from -1 up to 1. */
float noise_value(uint32_t seed, uint32_t index);

/* Floats are an eighth of a noise_value(). Codes cover their range, but E4M3 stays under 1, and scales are near 1.
 * `quantization` may be NULL, and must otherwise outlive the stack. */
struct matrices noise_matrices(enum dtype dtype, const struct quantization *quantization, uint32_t rows, uint32_t cols,
			       uintptr_t seed);
