/* A GPU as a device. */
#pragma once

#include "common/util.h"
#include "kernels/cuda/gpu.h"

#define PINNED_PIECE_BYTES ((size_t)8 << 20)

/* Nothing in it changes once its back end is open, so any thread may read it. */
struct gpu_device {
	struct device base;
	struct gpu gpu;
};

static inline const struct gpu *device_gpu(struct device *device)
{
	return &container_of(device, struct gpu_device, base)->gpu;
}

/* *device starts zeroed, and needs gpu_close(&device->gpu) even if this fails. */
int gpu_device_open(struct gpu_device *device, uint32_t ordinal, struct error *err);

/* Has allocate() give MEMORY_OWN_SHARED from now on, if the driver can export such memory. */
int gpu_device_share(struct gpu_device *device, struct error *err);
