/* A mailbox on the connection of wire.h, for which a thread of the test plays the stream. It needs no CUDA. */
#pragma once

#include "client/lib/mailbox_watch.h"
#include "tests/e2e/wire.h"

struct wire_mailbox {
	uint64_t id;
	struct mailbox_watch watch; /* This has the page and the bell. Its thread runs only if the test starts it. */
};

/* A call of the layer operation, with x and y apart in a buffer that is mapped here. */
struct wire_layer_call {
	Moe__Submit *submit;
	float *x, *y;
	size_t bytes; /* of each */
};

struct wire_layer_call wire_layer_call(uint32_t rows, unsigned seed);

/* These return 0, or a refusal's code with its message in err. They give -ECONNRESET if the daemon drops the client. */
int wire_mailbox_open(struct wire_mailbox *ret);
int wire_prepare(const struct wire_mailbox *mailbox, Moe__Submit *submit, uint32_t *ret_id);

/* Posts the call and rings. */
void wire_post(struct wire_mailbox *mailbox, uint32_t id);

/* Waits as a stream would, and returns what moe_mailbox_check() would. */
int wire_join(struct wire_mailbox *mailbox, struct moe_error *failure);
