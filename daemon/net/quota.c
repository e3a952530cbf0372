#include "daemon/net/quota.h"

#include <inttypes.h>

#include "common/machine.h"
#include "common/util.h"
#include "daemon/net/limits.h"

void quota_limits_init(struct quota_limit limits[N_QUOTAS], const struct config *config)
{
	uint64_t host = (uint64_t)config->max_host_buffer_mib << 20, gpu = (uint64_t)config->max_gpu_buffer_mib << 20;
	uint64_t upload = (uint64_t)config->max_upload_mib << 20;

	const struct quota_limit table[N_QUOTAS] = {
		[QUOTA_REQUESTS] = { "requests in flight", -EAGAIN, MAX_REQUESTS, MAX_REQUESTS_IN_ALL,
				     ASSURED_REQUESTS },
		[QUOTA_RESOURCES] = { "buffers and events", -ENOSPC, MAX_RESOURCES, MAX_RESOURCES_IN_ALL,
				      ASSURED_RESOURCES },
		[QUOTA_SUBSCRIPTIONS] = { "subscriptions", -ENOSPC, MAX_SUBSCRIPTIONS, MAX_SUBSCRIPTIONS_IN_ALL,
					  ASSURED_SUBSCRIPTIONS },
		[QUOTA_MAILBOXES] = { "mailboxes", -ENOSPC, MAX_MAILBOXES, MAX_MAILBOXES_IN_ALL, ASSURED_MAILBOXES },
		[QUOTA_PREPARED_BYTES] = { "bytes of prepared calls", -ENOSPC, MAX_PREPARED_BYTES,
					   MAX_PREPARED_BYTES_IN_ALL, ASSURED_PREPARED_BYTES },
		[QUOTA_ADMIN_JOBS] = { "loads, unloads and reloads under way", -EAGAIN, MAX_ADMIN_JOBS,
				       MAX_ADMIN_JOBS },
		[QUOTA_HOST_BYTES] = { "bytes of host buffers", -ENOSPC, host / 2, host, 0, "--max-host-buffer-mib" },
		[QUOTA_IPC_BYTES] = { "bytes of CUDA IPC buffers", -ENOSPC, MAX_IPC_BYTES, MAX_IPC_BYTES_IN_ALL },
		[QUOTA_VMM_BYTES] = { "bytes of CUDA VMM buffers", -ENOSPC, gpu / 2, gpu, 0, "--max-gpu-buffer-mib" },
		[QUOTA_UPLOADED_BYTES] = { "bytes of uploaded adapters", -ENOSPC, upload / 2, upload, 0,
					   "--max-upload-mib" },
		[QUOTA_UPLOADED_LAYERS] = { "layers of uploaded adapters", -ENOSPC, MAX_UPLOADED_LAYERS,
					    MAX_UPLOADED_LAYERS_IN_ALL },
	};
	memcpy(limits, table, sizeof table);
}

static uint64_t host_bytes_held(const struct devices *devices)
{
	uint64_t bytes = 0;

	for (const struct served_device *device = devices->items; device < devices->items + devices->count; device++) {
		const struct backend *backend = device->backend;
		const struct occupancy *used = &device->used;

		if (!backend->device->is_gpu)
			bytes += used->scratch +
				 (backend->n_ranks ? backend->ranks[0].weight_bytes : used->weights + used->adapters);
	}
	return bytes;
}

void quota_limits_follow_weights(struct quota_limit limits[N_QUOTAS], const struct config *config,
				 const struct devices *devices)
{
	if (config->max_host_buffer_mib)
		return;

	const uint64_t memory = machine_memory_limit(""), held = host_bytes_held(devices);
	struct quota_limit *host = &limits[QUOTA_HOST_BYTES];

	host->in_all = (uint64_t)(HOST_BUFFER_SHARE * (double)(memory - MIN(held, memory)));
	host->each = host->in_all / 2;
}

int quota_check(const struct quota_usage *usage, enum quota quota, uint64_t amount, struct error *err)
{
	const struct quota_limit *limit = &usage->limits[quota];
	uint64_t own = usage->held[quota];
	bool over_own = amount > limit->each - MIN(own, limit->each);
	bool is_assured = own + amount <= limit->assured || (usage->is_operator && limit->assured);

	if (!over_own && (is_assured || limit->held + amount <= limit->in_all))
		return 0;
	return error_because(err, limit->refusal, over_own ? REASON_CONNECTION_LIMIT : REASON_DAEMON_LIMIT,
			     "%s may have %" PRIu64 " %s; %" PRIu64 " are in use, and %" PRIu64 " more asked for%s%s",
			     over_own ? "a connection" : "all clients together", over_own ? limit->each : limit->in_all,
			     limit->what, over_own ? own : limit->held, amount, limit->flag ? "; see moed " : "",
			     limit->flag ? limit->flag : "");
}

void quota_take(struct quota_usage *usage, enum quota quota, uint64_t amount)
{
	usage->held[quota] += amount;
	usage->limits[quota].held += amount;
}

void quota_give_back(struct quota_usage *usage, enum quota quota, uint64_t amount)
{
	quota_take(usage, quota, -amount);
}

uint64_t quota_room(const struct quota_usage *usage, enum quota quota, enum reason *ret_limited_by)
{
	const struct quota_limit *limit = &usage->limits[quota];
	const uint64_t own = limit->each - MIN(usage->held[quota], limit->each);
	const uint64_t common = limit->in_all - MIN(limit->held, limit->in_all);

	*ret_limited_by = own <= common ? REASON_CONNECTION_LIMIT : REASON_DAEMON_LIMIT;
	return MIN(own, common);
}
