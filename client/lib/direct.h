/* Direct mode: the client maps the daemon's weights, and runs the daemon's kernels itself. The bits are the same, so a
 * call that cannot go this way for any reason goes through the daemon, which also explains whatever is wrong with it.
 * See docs/internals/direct.md. */
#pragma once

#include "client/direct/gpu_kernels.h"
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

/* A mapper brings weights within reach of the CPU's kernels, or of one mailbox's GPU. Each has leases of its own. */
struct image_mapper {
	/* Sets the image, and then the weights. The image is unmapped later even if this fails. */
	int (*map)(struct image_mapper *mapper, int fd, const Moe__Image *image, bool is_adapter, struct borrowed *ret,
		   struct error *err);
	void (*unmap)(struct image_mapper *mapper, const struct memory *image);
	bool on_gpu;
};

struct lease {
	uint64_t model, adapter; /* These are handles. `adapter` is 0 in the model's own lease. */
	bool experts_only;
	uint32_t n_layers;
	struct borrowed *layers; /* This is NULL if the lease is not in use, and so is the next. */
	struct image_mapper *mapper;

	/* A GPU may go on using weights after they are revoked. */
	bool is_retired;    /* No further call gets this lease. */
	bool is_in_a_graph; /* It must last as long as its mailbox. */
};

/* This names a layer, and outlives the model's handle. */
struct layer_name {
	uint64_t model;
	uint32_t n_layers, index, number;
};

struct range_weights {
	struct lease *lease;
	const struct backend_adapter *adapter; /* This is NULL where the adapter changes nothing. */
};

/* The weights that one call runs on. The caller sets the first four fields. */
struct call_weights {
	struct image_mapper *mapper;
	const Moe__Submit *submit;
	struct range_weights *ranges; /* This has room for each of the call's adapter ranges. */
	struct layer_name name;

	struct lease *lease;
	const struct backend_layer *layer;
};

/* The client's direct_lock guards all of this. */
struct direct {
	struct moe_client *client;
	const struct direct_kernels *kernels; /* These are the CPU's, and NULL until a call needs them. */
	struct image_mapper cpu_mapper;
	char family[32];
	struct call_log *log;
	struct context *context;		 /* This is NULL until a call needs it. */
	const struct backend_adapter **adapters; /* This has room for the rows of one batch. */
	uint64_t checked_ns;			 /* The connection was last looked at then. */
	bool is_orphan;				 /* The daemon has died. */
	bool is_replaced;			 /* Another has come since, which revokes every lease. */
	uint32_t n_leases;			 /* Those from this number on have never been used. */
	struct lease leases[MAX_LEASES];
};

/* ---- direct.c ---- */

/* Every call comes here first, which is also when revoked weights are let go. Returns whether it has run the call. If
 * not, the inputs are as they were, or else the daemon will refuse them too. */
bool direct_run(struct moe_client *client, const struct prepared_call *call, struct moe_result *ret);

/* The daemon alone orders calls, waits for events and makes reports. */
bool direct_needs_daemon(const Moe__Submit *submit);

/* Brings is_orphan and is_replaced up to date. It looks at the socket only every 100 ms. */
void direct_look_at_daemon(struct direct *direct);

/* Tells the daemon of a segment that has run. */
void direct_log(struct direct *direct, const struct call_weights *weights, const struct segment *segment,
		bool ends_call, uint64_t compute_ns);

/* ---- direct_setup.c ---- */

/* Reads $MOED_DIRECT into the client's options. */
int direct_read_environment(struct moe_client *client, struct error *err);

/* Makes client->direct and its context, unless they exist. The caller holds direct_lock. */
int direct_prepare(struct moe_client *client, struct error *err);

/* Makes client->direct unless it exists, and loads the GPU's kernels. The caller holds direct_lock. */
int direct_prepare_gpu(struct moe_client *client, const struct gpu_kernels **ret, struct error *err);

/* Unmaps the CPU's weights of a model and its adapters, or of an adapter. */
void direct_forget(struct moe_client *client, uint64_t handle);
void direct_close(struct moe_client *client);

/* ---- model.c ---- */

/* Returns false if the model has no such layer. */
bool layer_name_find(const struct moe_model *model, uint32_t number, struct layer_name *ret);

/* ---- lease.c ---- */

/* Maps the call's layer and its adapters, unless they are mapped already. */
int call_weights_borrow(struct direct *direct, struct call_weights *weights, struct error *err);

/* Gives the adapter of each of those rows. */
void call_weights_list_adapters(const struct call_weights *weights, uint32_t first_row, uint32_t rows,
				const struct backend_adapter **out);

void lease_give_back(struct direct *direct, struct lease *lease);

static inline uint32_t lease_number(const struct direct *direct, const struct lease *lease)
{
	return (uint32_t)(lease - direct->leases);
}

static inline bool lease_is_revoked(const struct direct *direct, const struct lease *lease)
{
	return direct->is_replaced || direct->log->revoked[lease_number(direct, lease)];
}
