/* Opens the buffers and events that a client asks for. That may block in the GPU driver, so it happens on libuv's
 * thread pool. A connection has one step there at a time, so clients take turns in the pool's queue. */
#pragma once

#include "daemon/net/connection.h"

/* The commands. `fd` remains the caller's. */
int opening_add_buffer(struct connection *connection, uint64_t command, const Moe__AddBuffer *add, int fd,
		       struct error *err);
int opening_add_event(struct connection *connection, uint64_t command, const Moe__AddEvent *add, struct error *err);

/* Fails the connection's openings: the one in the pool after its step, and the others now. The reason must last. */
void openings_abort(struct connection *connection, const struct error *reason);
