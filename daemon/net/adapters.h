/* Handles the commands that open, upload and close adapters. */
#pragma once

#include "daemon/net/connection.h"

/* Fails, and says why, if this daemon takes no uploads. */
int adapters_check_uploads(const struct stats *stats, struct error *err);

/* These handle OpenAdapter, UploadAdapter and CloseAdapter. If an upload takes over the descriptor, *fd becomes -1. */
int adapters_open(struct connection *connection, uint64_t id, const Moe__OpenAdapter *open, struct error *err);
int adapters_upload(struct connection *connection, uint64_t id, const Moe__UploadAdapter *asked, int *fd,
		    struct error *err);
int adapters_close(struct connection *connection, uint64_t id, const Moe__CloseAdapter *close, struct error *err);

/* Removes all of the connection's uploads from the catalog. */
void adapters_close_all(struct connection *connection);

/* This is the on_unused() of a connection's adapter owner. It returns the quota. */
void adapters_on_unused(struct adapter_owner *owner, const struct adapter *adapter);
