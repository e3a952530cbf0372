/* Counts what each connection holds of the daemon, and what all of them hold together, against the limits. */
#pragma once

#include "daemon/catalog/devices.h"

enum quota {
	QUOTA_REQUESTS,
	QUOTA_RESOURCES,
	QUOTA_SUBSCRIPTIONS,
	QUOTA_MAILBOXES,
	QUOTA_PREPARED_BYTES,
	QUOTA_ADMIN_JOBS,
	QUOTA_HOST_BYTES,
	QUOTA_IPC_BYTES,
	QUOTA_VMM_BYTES,
	QUOTA_UPLOADED_BYTES,
	QUOTA_UPLOADED_LAYERS,
	N_QUOTAS
};

struct quota_limit {
	const char *what;
	int refusal;	       /* the negative errno for going over the limit */
	uint64_t each, in_all; /* the limits for one connection, and for all together */

	/* The amount that a connection gets whatever the others hold. If it is not 0, an operator always gets
	 * `each`. */
	uint64_t assured;
	const char *flag; /* the option that sets the limit, or NULL */
	uint64_t held;	  /* The amount that all connections together hold now. */
};

/* The amounts that one connection holds. */
struct quota_usage {
	struct quota_limit *limits; /* The N_QUOTAS limits, which all connections share. */
	bool is_operator;
	uint64_t held[N_QUOTAS];
};

void quota_limits_init(struct quota_limit limits[N_QUOTAS], const struct config *config);

/* Sets the default quota for host buffers from the memory that the weights leave. The daemon is the first to touch the
 * pages of a sparse buffer, so they count against its own limit. Call this whenever the weights have changed. */
void quota_limits_follow_weights(struct quota_limit limits[N_QUOTAS], const struct config *config,
				 const struct devices *devices);

int quota_check(const struct quota_usage *usage, enum quota quota, uint64_t amount, struct error *err);
void quota_take(struct quota_usage *usage, enum quota quota, uint64_t amount);
void quota_give_back(struct quota_usage *usage, enum quota quota, uint64_t amount);

/* Returns how much more the connection may take of a quota that assures nothing, and says whose limit that is. */
uint64_t quota_room(const struct quota_usage *usage, enum quota quota, enum reason *ret_limited_by);
