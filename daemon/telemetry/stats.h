/* The daemon's own counters. Those of a model or a layer are in the catalog. */
#pragma once

#include "daemon/catalog/catalog.h"

struct stats {
	const struct catalog *catalog;
	const struct devices *devices;
	const char *gpu_uuid; /* empty on the CPU */
	double load_balance_alpha;

	struct meter meter;
	uint64_t outcomes_without_model[N_OUTCOMES];			/* requests for no model that is served */
	uint64_t changes_made, changes_failed;				/* loads, unloads and reloads */
	uint64_t clients, buffers, host_buffer_bytes, gpu_buffer_bytes; /* now */
};

static inline const char *stats_home(const struct stats *stats)
{
	return stats->devices->items->backend->device;
}

struct memory_uses {
	size_t count;
	struct memory_use {
		const char *device, *kind;
		uint64_t bytes;
	} items[3 * MAX_DEVICES + 2];
};

struct memory_uses stats_memory(const struct stats *stats);
