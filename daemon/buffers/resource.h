/* A resource is a buffer or a CUDA event that a client shares with the daemon. Opening or closing one can block in the
 * GPU driver, so both happen in steps on libuv's thread pool. Everything else here belongs to the event loop. */
#pragma once

#include "daemon/loop/watchdog.h"
#include "daemon/telemetry/stats.h"

enum resource_kind {
	RESOURCE_HOST_BUFFER,
	RESOURCE_IPC_BUFFER,
	RESOURCE_VMM_BUFFER,
	RESOURCE_EVENT,
};

/* A description of the buffer or event that is to be opened. */
struct resource_source {
	enum resource_kind kind;
	uint64_t size;			 /* Size of a buffer in bytes; 0 for an event. */
	uint8_t handle[IPC_HANDLE_SIZE]; /* CUDA IPC handle of a buffer's allocation, or of an event. */
	uint64_t offset;		 /* where an IPC buffer starts in its allocation */
	int client_fd;			 /* the client's memfd, or -1. Opening closes it and sets this to -1 */
	int new_fd; /* Descriptor by which the client can map memory that opening has made; -1 until then. */
};

struct client_resource {
	struct resource_table *table;
	TAILQ_ENTRY(client_resource) link; /* Link in its table's list, and later in the pool's closing queue. */
	enum resource_kind kind;
	uint64_t size;		  /* The size that was asked for. The memory of a VMM buffer may be larger. */
	uint64_t id;		  /* The id by which the client names it; 0 until it is published. */
	unsigned references;	  /* one for the table, and one for each use by a request */
	uint64_t release_command; /* the id of the command that waits for it to be closed, or 0 */

	struct device_event *event; /* The CUDA event; NULL if the resource is a buffer. */
	struct memory memory;
	void *mapping;	       /* where a host buffer is mapped; otherwise NULL */
	uint64_t shared_bytes; /* how much of the mapping, from its start, the device can reach */
};

/* The pool is what all clients' resources have in common. It closes one resource at a time, so that a driver call that
 * hangs ties up only one thread. */
struct resource_pool {
	uv_loop_t *loop;
	struct device *device;
	struct stats *stats;
	TAILQ_HEAD(, client_resource) closing; /* Resources that wait to be closed; the first is under way. */
	uv_work_t work;
	struct progress progress;
};

/* A table holds the resources that one client can name. It must last until the last of them has been freed. */
struct resource_table {
	struct resource_pool *pool;
	/* This callback runs just before each of the table's resources is freed. */
	void (*on_closed)(const struct client_resource *resource);
	TAILQ_HEAD(, client_resource) published;
	uint64_t last_id;
};

void resource_pool_init(struct resource_pool *pool, uv_loop_t *loop, struct device *device, struct stats *stats,
			struct watchdog *watchdog);

void resource_table_init(struct resource_table *table, struct resource_pool *pool,
			 void (*on_closed)(const struct client_resource *resource));

/* Removes every resource from the table. */
void resource_table_clear(struct resource_table *table);

/* Returns a resource that is not open yet and has one reference, or NULL if memory is short. */
struct client_resource *resource_new(struct resource_table *table, const struct resource_source *source);

/* Takes the next step of opening a resource, on a pool thread. Returns 1 if a further step is needed, and 0 if not. */
int resource_open_step(struct client_resource *resource, struct resource_source *source, struct error *err);

/* Gives the resource the id table->last_id + 1. The table takes over the caller's reference. */
void resource_publish(struct client_resource *resource);

/* Takes a resource out of its table. It is closed once no request uses it. */
void resource_remove(struct client_resource *resource);

/* Returns NULL if the table has no such id. It takes no reference. */
struct client_resource *resource_find(const struct resource_table *table, uint64_t id);

/* These take and drop a reference, and accept NULL. Dropping the last one closes the resource. */
struct client_resource *resource_get(struct client_resource *resource);
void resource_put(struct client_resource *resource);
