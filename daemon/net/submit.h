/* What a connection's requests have in common, whether they come from its socket or from a mailbox. */
#pragma once

#include "daemon/net/connection.h"

/* Translates the message, and checks nothing. The call points to `adapters`. */
struct layer_call submit_read(const struct connection *connection, const Moe__Submit *submit,
			      struct call_adapter adapters[MAX_ADAPTER_RANGES]);

/* These bracket a request, which counts against the connection's quota and keeps a stopping daemon waiting. */
int submit_admit(struct connection *connection, struct error *err);
void submit_end(struct connection *connection);
