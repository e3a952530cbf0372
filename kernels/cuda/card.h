/* What the driver tells of a GPU without making a context on it. */
#pragma once

#include "common/cuda_driver.h"
#include "kernels/cuda/plan.h"

struct card {
	CUdevice device;
	struct device_limits limits;
	int major, minor;	 /* compute capability */
	int uses_host_addresses; /* kernels reach pinned memory at the address that the host has it */
	char name[80];
	CUuuid uuid;
};

/* Returns -ENODEV if there is no driver, no such GPU, or only one that is too old. */
int card_find(struct card *card, uint32_t ordinal, struct error *err);

static inline bool card_is_hopper(const struct card *card)
{
	return card->major == 9 && card->minor == 0;
}
