/* The daemon's end of a mailbox, which is the second source of requests beside the socket. It keeps the calls that the
 * client has prepared, and submits one whenever its id appears in the page. It relies on nothing else in the page. */
#pragma once

#include "daemon/net/connection.h"
#include "daemon/net/mailbox_poller.h"

/* Adds a mailbox to the connection, and gives the descriptor of its page, which the caller closes. */
int mailbox_open(struct connection *connection, struct mailbox_poller *poller, uint64_t id, struct mailbox **ret,
		 int *ret_fd, struct error *err);

int mailbox_find(const struct connection *connection, uint64_t id, struct mailbox **ret, struct error *err);

/* Takes over one end of a socket pair, on success. The mailbox is then polled after each byte that comes from the other
 * end, and closes when that hangs up. */
int mailbox_listen(struct mailbox *mailbox, int bell, struct error *err);
bool mailbox_has_bell(const struct mailbox *mailbox);

/* Checks the call and keeps a copy. The copy names its weights and buffers, and does not hold them. */
int mailbox_prepare(struct mailbox *mailbox, const struct layer_call *call, uint32_t *ret_id, struct error *err);

/* Tells the client why, releases its streams for good, and withdraws the call in flight. */
void mailbox_close(struct mailbox *mailbox, const struct error *reason);
void mailboxes_close(struct connection *connection, const struct error *reason);
