/* The client's end of a mailbox. mailbox.c opens, checks and closes it, and mailbox_call.c has its calls. */
#pragma once

#include "client/lib/call.h"
#include "client/lib/mailbox_watch.h"
#include "client/lib/stream_link.h"

struct stream_call {
	uint32_t id;
	struct layer_sizes sizes;
	struct segment whole; /* Its views have the addresses at which the mailbox's GPU sees the buffers. */
};

struct moe_mailbox {
	struct client_handle handle;
	uint64_t id; /* This is 0 until the daemon has been asked for the mailbox. */
	struct stream_link link;
	struct mailbox_watch watch;
	bool is_watched;
	bool has_told_of_timeout;

	/* The call with the id N is at N - 1. It is NULL if this process never learnt of the call. */
	struct stream_call **calls;
	uint32_t n_calls;
	struct gpu_direct *direct; /* This is NULL unless the daemon lends weights on a GPU. */

	/* What moe_enqueue() has started, until moe_join(). */
	enum {
		UNJOINED_NONE,
		UNJOINED_POSTED,
		UNJOINED_DIRECT,
	} unjoined;
};

void mailbox_free_calls(struct moe_mailbox *mailbox);
