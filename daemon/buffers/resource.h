/* The buffers and events that a client shares with the daemon. opening.c opens them. Closing one may
 * block in the GPU driver, so it happens on libuv's thread pool. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "daemon/net/connection.h"
#include "kernels/backend.h"

struct client_resource {
	struct connection *connection;
	TAILQ_ENTRY(client_resource) link; /* in the connection's list, and later in the reaper's */
	uint64_t id;			   /* 0 until it is published */
	unsigned references;		   /* the list's, and one for each use by a request */
	uint64_t release_command;	   /* to answer when it is gone, or 0 */
	enum quota quota;
	uint64_t charged; /* bytes, against that */

	struct backend_event *event; /* NULL in a buffer */
	struct memory memory;
	void *mapping;	       /* of a memfd */
	uint64_t shared_bytes; /* at the start of the mapping, which the back end has taken */
};

/* Closes one resource at a time, so that a driver call that hangs ties up only one thread of the pool. */
struct reaper {
	TAILQ_HEAD(, client_resource) queue; /* the first is being closed */
	uv_work_t work;
};

void reaper_init(struct reaper *reaper);

/* Makes a resource that is not open yet, with one reference, and charges `size` to the connection's quota. */
int resource_create(struct connection *connection, enum quota quota, uint64_t size, struct client_resource **ret,
		    struct error *err);

/* Hands the back end the next piece of the mapping. It may block, so it is for a pool thread. */
int resource_share_piece(struct client_resource *resource, struct error *err);

/* Lets commands name it. The connection's list takes over the caller's reference. */
void resource_publish(struct client_resource *resource, uint64_t id);

/* The Release command. */
int resource_release(struct connection *connection, uint64_t command, uint64_t id, struct error *err);

/* Releases all that a closed connection had. */
void resources_drop(struct connection *connection);

/* Returns a new reference, or NULL. */
struct client_resource *resource_get(struct connection *connection, uint64_t id);
void resource_put(struct client_resource *resource);
