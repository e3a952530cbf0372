#include "daemon/telemetry/stats.h"

struct memory_uses stats_memory(const struct stats *stats)
{
	struct memory_uses uses = { 0 };

	for (size_t i = 0; i < stats->devices->count; i++) {
		const struct served_device *device = &stats->devices->items[i];
		const char *name = device->backend->device->name;

		uses.items[uses.count++] = (struct memory_use){ name, "weights", device->used.weights };
		uses.items[uses.count++] = (struct memory_use){ name, "adapters", device->used.adapters };
		uses.items[uses.count++] = (struct memory_use){ name, "scratch", device->used.scratch };
	}
	uses.items[uses.count++] = (struct memory_use){ "cpu", "buffers", stats->host_buffer_bytes };
	if (*stats->gpu_uuid)
		uses.items[uses.count++] = (struct memory_use){ stats_home(stats), "buffers", stats->gpu_buffer_bytes };
	if (stats->config->direct != DIRECT_NONE)
		uses.items[uses.count++] = (struct memory_use){ "cpu", "lent", stats->lent_cpu_bytes };
	if (stats->devices->items->backend->shares_weights)
		uses.items[uses.count++] = (struct memory_use){ stats_home(stats), "lent", stats->lent_gpu_bytes };
	return uses;
}
