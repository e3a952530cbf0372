/* A connection to the daemon, which outlives a restart of the daemon or a reload of its model. */
#pragma once

#include "client/ggml/block.h"

/* A session starts zeroed, and belongs to one thread at a time. */
struct session {
	struct moe_direct_options threads;  /* The owner sets this, and a session keeps it when it is detached. */
	const struct held_experts *experts; /* what `model` has been found to equal */
	struct moe_client *client;
	struct moe_model *model;
	struct moe_buffer *buffer;
};

/* Finds the daemon's model that has these experts. If the daemon is away, this waits for it for a time. */
int session_attach(struct session *session, const struct held_experts *experts, struct error *err);
void session_detach(struct session *session);

/* Computes block->y, after attaching if need be. Returns -ENOTSUP if the daemon's arithmetic is not the block's. */
int session_run(struct session *session, const struct block *block, struct error *err);
