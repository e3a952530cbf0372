/* Handles the commands that open and release buffers and events. A connection has one step of one opening on libuv's
 * thread pool at a time, so clients take turns in the pool's queue. */
#pragma once

#include "daemon/net/connection.h"

/* These handle AddBuffer, AddEvent and Release. If a buffer takes over the descriptor, *fd becomes -1. */
int opening_add_buffer(struct connection *connection, uint64_t command, const Moe__AddBuffer *add, int *fd,
		       struct error *err);
int opening_add_event(struct connection *connection, uint64_t command, const Moe__AddEvent *add, struct error *err);
int opening_release(struct connection *connection, uint64_t command, uint64_t id, struct error *err);

/* This is the on_closed() of a connection's resource table. It returns the quota, and answers a Release that waits. */
void opening_on_resource_closed(const struct client_resource *resource);

/* Fails the connection's openings: the one in the pool after its step, and the others now. The reason must last. */
void openings_abort(struct connection *connection, const struct error *reason);
