/* What the driver tells of a GPU without making a context on it. */
#pragma once

#include "common/cuda_driver.h"
#include "kernels/cuda/plan.h"

struct gpu_properties {
	CUdevice device;
	struct device_limits limits;
	int major, minor;	 /* compute capability */
	int uses_host_addresses; /* kernels reach pinned memory at the address that the host has it */
	char name[80];
	CUuuid uuid;
};

/* Returns -ENODEV if there is no driver, no such GPU, or only one that is too old. */
int gpu_find(struct gpu_properties *properties, uint32_t ordinal, struct error *err);

static inline bool gpu_is_hopper(const struct gpu_properties *properties)
{
	return properties->major == 9 && properties->minor == 0;
}
