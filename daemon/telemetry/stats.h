/* Holds the daemon's own counters. Those of a model or a layer are in the catalog. */
#pragma once

#include "daemon/catalog/catalog.h"

struct stats {
	const struct config *config;
	const struct catalog *catalog;
	const struct devices *devices;
	const char *gpu_uuid; /* UUID of the home device; empty if that is the CPU. */
	time_t start_time;
	bool is_ready; /* Whether the first models have loaded, and no stop has begun. */

	struct meter meter;
	uint64_t outcomes_without_model[N_OUTCOMES]; /* Outcomes of requests that named no served model. */
	uint64_t changes_made, changes_failed;	     /* Loads, unloads and reloads, by their result. */
	uint64_t uploads_made, uploads_failed;
	/* The connections and buffers that exist now. */
	uint64_t clients, buffers, host_buffer_bytes, gpu_buffer_bytes;
	/* Size of the weights that are no longer served, but that clients still map. */
	uint64_t lent_cpu_bytes, lent_gpu_bytes;
	uint64_t last_batch; /* Serial number of the batch that ended last, on any device. */

	/* The share clock runs at 1/n of real time while n devices are busy. How far it moves during a batch is that
	 * batch's part of the time in which any device was busy. */
	unsigned busy_devices;
	double share_clock_ns;
	uint64_t share_clock_set_ns; /* Time at which the share clock was last advanced. */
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
	} items[3 * MAX_DEVICES + 4];
};

struct memory_uses stats_memory(const struct stats *stats);
