/* Layers of identity matrices. They pass BF16 values along exactly on every back end, so that y shows, value by value,
 * what one step does. Errors that a sum of many products would hide under a loose tolerance stand out. */
#pragma once

#include "tests/kernels/fixture.h"

/* Every size is options.hidden; a latent size and a shared width only say whether there is one. There is one expert
 * unless more are asked for, and the router gives one of them a weight of exactly 1. A matrix stays the identity, times
 * its outer scale, if it is then quantized with probe_quantize(). */
struct layer_desc *probe_layer(struct random_layer_options options);

/* As random_quantize(), for formats without zero points. */
struct quantization *probe_quantize(struct layer_desc *layer, struct matrices *stack, uint32_t count,
				    const struct random_format *format);

/* With x in BF16, and no weights. */
struct request probe_request(struct fixture *fixture, enum op op, uint32_t rows);

/* Runs a layer of `size` columns on an identity x, whose row r picks column r of a matrix, and checks y value by value
 * with request_check_values(). Frees the layer. */
void probe_check_columns(struct layer_desc *layer, uint32_t size, double floor);
