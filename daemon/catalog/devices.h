/* The devices that layers may be placed on. All are opened at the start. */
#pragma once

#include "daemon/config/config.h"
#include "daemon/engine/staging.h"
#include "daemon/ranks/sharded.h"

#define MAX_DEVICES 17 /* That is sixteen GPUs and the CPU. */

/* These are in bytes. */
struct occupancy {
	uint64_t weights, adapters, scratch;
};

struct served_device {
	struct backend *backend;
	struct context *context; /* The device's engine runs its batches in this. */
	struct staging *staging; /* This is NULL for the home device, which reaches clients' buffers itself. */
	struct device_choice name;
	uint64_t budget;  /* All that the device holds must stay within this. UINT64_MAX stands for no limit. */
	uint64_t fill_to; /* `auto` places layers here only up to so many bytes. */

	/* This includes weights that only requests still hold. The event loop changes it, and never during a load. */
	struct occupancy used;
};

/* The first device is home: it opens clients' buffers and events. It is a GPU if any is. */
struct devices {
	struct link *link; /* This leads to the other ranks, or is NULL. */
	size_t count;
	struct served_device items[MAX_DEVICES];
};

static inline struct device *devices_home(const struct devices *devices)
{
	return devices->items->backend->device;
}

/* `ranks` is NULL without --parallel. With it, the one device is all of them together. */
int devices_open(struct devices *devices, const struct config *config, const struct rank_setup *ranks,
		 struct error *err);
void devices_close(struct devices *devices);

/* Returns a device's index. For `auto` that is home, where such a layer goes first. */
size_t devices_find(const struct devices *devices, struct device_choice name);
