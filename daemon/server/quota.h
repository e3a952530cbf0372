/* Counts what each connection holds of the daemon, and what all of them do, against the limits. */
#pragma once

#include "daemon/config/config.h"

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
	uint64_t each, in_all, assured;
	const char *flag; /* that sets it, or NULL */
	uint64_t held;
};

void allowances_init(struct allowance allowances[N_QUOTAS], const struct config *config);

int quota_check(const struct connection *connection, enum quota quota, uint64_t amount, struct error *err);
void quota_take(struct connection *connection, enum quota quota, uint64_t amount);
void quota_give_back(struct connection *connection, enum quota quota, uint64_t amount);
