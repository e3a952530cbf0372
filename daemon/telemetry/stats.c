#include "daemon/telemetry/stats.h"

struct memory_uses stats_memory(const struct stats *stats)
{
	const char *device = stats->backend->device;
	struct memory_uses uses = {
		.count = 4,
		.items = { { device, "weights", stats->weight_bytes },
			   { device, "adapters", stats->adapter_bytes },
			   { device, "scratch", stats->scratch_bytes },
			   { "cpu", "buffers", stats->host_buffer_bytes } },
	};
	if (*stats->gpu_uuid)
		uses.items[uses.count++] = (struct memory_use){ device, "buffers", stats->gpu_buffer_bytes };
	return uses;
}
