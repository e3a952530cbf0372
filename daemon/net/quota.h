/* Counts what each connection holds of the daemon, and what all of them do, against the limits. */
#pragma once

#include "daemon/catalog/devices.h"

struct connection;

enum quota {
	QUOTA_REQUESTS,
	QUOTA_RESOURCES,
	QUOTA_SUBSCRIPTIONS,
	QUOTA_ORDERS,
	QUOTA_HOST_BYTES,
	QUOTA_IPC_BYTES,
	QUOTA_VMM_BYTES,
	N_QUOTAS
};

struct allowance {
	const char *what;
	int refusal;
	uint64_t each, in_all;
	uint64_t assured; /* a connection gets this much whatever the others hold. If it is not 0, an operator gets
			     `each` */
	const char *flag; /* that sets it, or NULL */
	uint64_t held;
};

void allowances_init(struct allowance allowances[N_QUOTAS], const struct config *config);

/* Sets the default quota for host buffers from the memory that the weights leave. The daemon is the first to touch the
 * pages of a sparse buffer, so they count against its own limit. Call this whenever the weights have changed. */
void allowances_follow_weights(struct allowance allowances[N_QUOTAS], const struct config *config,
			       const struct devices *devices);

int quota_check(const struct connection *connection, enum quota quota, uint64_t amount, struct error *err);
void quota_take(struct connection *connection, enum quota quota, uint64_t amount);
void quota_give_back(struct connection *connection, enum quota quota, uint64_t amount);
