/* Holds the daemon's own counters. Those of a model or a layer are in the catalog. */
#pragma once

#include "daemon/catalog/catalog.h"

struct stats {
	const struct config *config;
	const struct catalog *catalog;
	const struct devices *devices;
	const char *gpu_uuid; /* empty on the CPU */

	struct meter meter;
	uint64_t outcomes_without_model[N_OUTCOMES]; /* count the requests that named no model that is served */
	uint64_t changes_made, changes_failed;	     /* count loads, unloads and reloads */
	uint64_t clients, buffers, host_buffer_bytes, gpu_buffer_bytes; /* are what exists now */
	uint64_t last_batch;						/* numbers the batches of all devices */

	/* The share clock runs at 1/n of real time while n devices are busy. How far it moves during a batch is that
	 * batch's part of the time in which any device was busy. */
	unsigned busy_devices;
	double share_clock_ns;
	uint64_t share_clock_set_ns; /* when it was last brought up to date */
};

static inline const char *stats_home(const struct stats *stats)
{
	return devices_home(stats->devices)->name;
}

struct memory_uses {
	size_t count;
	struct memory_use {
		const char *device, *kind;
		uint64_t bytes;
	} items[3 * MAX_DEVICES + 2];
};

struct memory_uses stats_memory(const struct stats *stats);
