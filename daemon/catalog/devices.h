/* The devices that layers may be placed on. All are opened at the start. */
#pragma once

#include "daemon/config/config.h"
#include "kernels/shard/shard.h"

#define MAX_DEVICES 17 /* sixteen GPUs and the CPU */

/* In bytes. */
struct occupancy {
	uint64_t weights, adapters, scratch;
};

struct device {
	struct backend *backend;
	struct device_choice name;
	uint64_t budget;  /* for all that it holds; UINT64_MAX for none */
	uint64_t fill_to; /* as far as `auto` takes that */
	struct occupancy
		used; /* with what only requests still hold. The event loop changes it, and never during a load */
};

/* The first is home: it opens clients' buffers, and the others are behind relays. It is a GPU if any is. */
struct devices {
	struct backend *buffers; /* home's, or the trunk of a sharded one */
	struct link *link;	 /* to the other ranks, or NULL */
	size_t count;
	struct device items[MAX_DEVICES];
};

/* `ranks` is NULL without --parallel. With it, the one device is all of them together. */
int devices_open(struct devices *devices, const struct config *config, const struct rank_setup *ranks,
		 struct error *err);
void devices_close(struct devices *devices);

/* Gives an index. For `auto` that is home, where such a layer goes first. */
size_t devices_find(const struct devices *devices, struct device_choice name);
