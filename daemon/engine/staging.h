/* Clients' buffers are opened by the home device, and another GPU cannot reach them. Nor can the CPU reach those that
 * are on the home GPU. For such a device, the engine copies a batch's rows through pinned host memory. */
#pragma once

#include "kernels/backend.h"

/* The buffer in which each of a segment's views lies. */
typedef const struct memory *segment_buffers[N_TENSORS];

struct staging;

int staging_create(struct device *home, struct device *device, struct staging **ret, struct error *err);

/* `staging` may be NULL. */
void staging_destroy(struct staging *staging);

/* Makes room for the layer's largest batch. This may be called while a batch runs. */
int staging_reserve(struct staging *staging, const struct backend_layer *layer, struct error *err);

/* Copies the inputs out of the clients' buffers, and points the segments' views at where the device finds them. */
int staging_copy_in(struct staging *staging, const struct batch *batch, const segment_buffers *buffers,
		    struct error *err);

/* Copies the outputs of the batch that staging_copy_in() was last given to the clients' buffers. */
int staging_copy_out(struct staging *staging, struct error *err);
