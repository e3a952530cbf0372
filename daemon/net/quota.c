#include "daemon/net/quota.h"

#include <inttypes.h>

#include "common/machine.h"
#include "daemon/net/limits.h"
#include "daemon/server.h"

void allowances_init(struct allowance allowances[N_QUOTAS], const struct config *config)
{
	uint64_t host = (uint64_t)config->max_host_buffer_mib << 20, gpu = (uint64_t)config->max_gpu_buffer_mib << 20;

	const struct allowance table[N_QUOTAS] = {
		[QUOTA_REQUESTS] = { "requests in flight", -EAGAIN, MAX_REQUESTS, MAX_REQUESTS_IN_ALL,
				     ASSURED_REQUESTS },
		[QUOTA_RESOURCES] = { "buffers and events", -ENOSPC, MAX_RESOURCES, MAX_RESOURCES_IN_ALL,
				      ASSURED_RESOURCES },
		[QUOTA_SUBSCRIPTIONS] = { "subscriptions", -ENOSPC, MAX_SUBSCRIPTIONS, MAX_SUBSCRIPTIONS_IN_ALL,
					  ASSURED_SUBSCRIPTIONS },
		[QUOTA_ORDERS] = { "loads, unloads and reloads under way", -EAGAIN, MAX_ORDERS, MAX_ORDERS },
		[QUOTA_HOST_BYTES] = { "bytes of host buffers", -ENOSPC, host / 2, host, 0, "--max-host-buffer-mib" },
		[QUOTA_IPC_BYTES] = { "bytes of CUDA IPC buffers", -ENOSPC, MAX_IPC_BYTES, MAX_IPC_BYTES_IN_ALL },
		[QUOTA_VMM_BYTES] = { "bytes of CUDA VMM buffers", -ENOSPC, gpu / 2, gpu, 0, "--max-gpu-buffer-mib" },
	};
	memcpy(allowances, table, sizeof table);
}

static uint64_t host_bytes_held(const struct devices *devices)
{
	uint64_t bytes = 0;

	for (const struct device *device = devices->items; device < devices->items + devices->count; device++) {
		const struct backend *backend = device->backend;
		const struct occupancy *used = &device->used;

		if (strcmp(backend->device, "cpu") == 0)
			bytes += used->scratch +
				 (backend->n_ranks ? backend->ranks[0].weight_bytes : used->weights + used->adapters);
	}
	return bytes;
}

void allowances_follow_weights(struct allowance allowances[N_QUOTAS], const struct config *config,
			       const struct devices *devices)
{
	if (config->max_host_buffer_mib)
		return;

	const uint64_t limit = machine_memory_limit(""), held = host_bytes_held(devices);
	struct allowance *host = &allowances[QUOTA_HOST_BYTES];

	host->in_all = (uint64_t)(HOST_BUFFER_SHARE * (double)(limit - MIN(held, limit)));
	host->each = host->in_all / 2;
}

int quota_check(const struct connection *connection, enum quota quota, uint64_t amount, struct error *err)
{
	const struct allowance *allowance = &connection->server->allowances[quota];
	uint64_t own = connection->held[quota];
	bool over_own = amount > allowance->each - MIN(own, allowance->each);
	bool is_assured = own + amount <= allowance->assured || (connection->admin && allowance->assured);

	if (!over_own && (is_assured || allowance->held + amount <= allowance->in_all))
		return 0;
	return error_because(err, allowance->refusal, over_own ? REASON_CONNECTION_LIMIT : REASON_DAEMON_LIMIT,
			     "%s may have %" PRIu64 " %s; %" PRIu64 " are in use, and %" PRIu64 " more asked for%s%s",
			     over_own ? "a connection" : "all clients together",
			     over_own ? allowance->each : allowance->in_all, allowance->what,
			     over_own ? own : allowance->held, amount, allowance->flag ? "; see moed " : "",
			     allowance->flag ? allowance->flag : "");
}

void quota_take(struct connection *connection, enum quota quota, uint64_t amount)
{
	connection->held[quota] += amount;
	connection->server->allowances[quota].held += amount;
}

void quota_give_back(struct connection *connection, enum quota quota, uint64_t amount)
{
	quota_take(connection, quota, -amount);
}
