/* Keeps account of the weights that clients have mapped. The daemon cannot take such memory back. When it stops serving
 * the weights it revokes the loan, and counts the bytes until the last client has let go. */
#pragma once

#include "daemon/telemetry/stats.h"

/* There is one loan for a model or an adapter, however many clients hold a lease on it. */
struct loan {
	LIST_ENTRY(loan) link;
	const struct catalog_entry *entry; /* This is NULL once the loan is revoked, and so is the next. */
	struct model *model;		   /* For an adapter, this is the model that it belongs to. */
	unsigned leases;
	uint64_t cpu_bytes, gpu_bytes; /* Size of the layers that have been lent. */
	bool is_lent[];		       /* This has an element for each of the model's layers. */
};

struct loans {
	struct stats *stats;
	LIST_HEAD(, loan) served;
};

/* Adds a lease to the entry's loan, and returns that, or NULL if memory is short. */
struct loan *loans_get(struct loans *loans, const struct catalog_entry *entry, struct model *model);
void loans_put(struct loans *loans, struct loan *loan);

void loan_add_layer(struct loan *loan, size_t index, bool on_gpu, uint64_t bytes);

/* Returns the entry's loan, or NULL if nobody has a lease on it. */
struct loan *loans_find(const struct loans *loans, const struct catalog_entry *entry);
void loans_revoke(struct loans *loans, struct loan *loan);
