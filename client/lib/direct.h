/* Direct mode: the client maps the daemon's weights, and runs the daemon's kernels itself. The bits are the same, so a
 * call that cannot go this way for any reason goes through the daemon, which also explains whatever is wrong with it.
 * See docs/internals/direct.md. */
#pragma once

#include "client/direct/kernels.h"
#include "client/lib/call.h"
#include "proto/call_log.h"

/* The weights of one layer of a model or of an adapter. */
struct borrowed {
	enum {
		BORROWED_NOT_YET,
		BORROWED_HELD,
		BORROWED_NEVER,
	} state;
	struct memory image;
	void *weights; /* This is a struct backend_layer or backend_adapter, or NULL where an adapter changes nothing.
			*/
};

struct lease {
	uint64_t model, adapter; /* These are handles. `adapter` is 0 in the model's own lease. */
	bool experts_only;
	uint32_t n_layers;
	struct borrowed *layers; /* This is NULL if the lease is not in use. */
};

/* The client's direct_lock guards all of this. */
struct direct {
	struct moe_client *client;
	const struct direct_kernels *kernels;
	char family[32];
	struct call_log *log;
	struct context *context;		 /* This is NULL until a call needs it. */
	const struct backend_adapter **adapters; /* This has room for the rows of one batch. */
	uint64_t checked_ns;			 /* The connection and all leases were last looked at then. */
	bool is_orphan;				 /* The daemon has died, and no other has come yet. */
	uint32_t n_leases;			 /* Those from this number on have never been used. */
	struct lease leases[MAX_LEASES];
};

/* ---- direct.c ---- */

/* Every call comes here first, which is also when revoked weights are let go. Returns whether it has run the call. If
 * not, the inputs are as they were, or else the daemon will refuse them too. */
bool direct_run(struct moe_client *client, const struct prepared_call *call, struct moe_result *ret);

/* ---- direct_setup.c ---- */

/* Reads $MOED_DIRECT into the client's options. */
int direct_read_environment(struct moe_client *client, struct error *err);

/* Makes client->direct and its context, unless they exist. The caller holds direct_lock. */
int direct_prepare(struct moe_client *client, struct error *err);

/* Unmaps the weights of a model and its adapters, or of an adapter. */
void direct_forget(struct moe_client *client, uint64_t handle);
void direct_close(struct moe_client *client);

/* ---- lease.c ---- */

/* Gives the lease on those weights, with that layer mapped, or NULL. `index` is into the model's layers. */
struct lease *lease_get(struct direct *direct, const struct moe_model *model, uint64_t adapter, uint32_t index);
void lease_give_back(struct direct *direct, struct lease *lease);

static inline uint32_t lease_number(const struct direct *direct, const struct lease *lease)
{
	return (uint32_t)(lease - direct->leases);
}

static inline bool lease_is_revoked(const struct direct *direct, const struct lease *lease)
{
	return direct->log->revoked[lease_number(direct, lease)];
}
