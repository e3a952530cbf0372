#include "daemon/buffers/resource.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "common/util.h"
#include "daemon/server.h"

int resource_create(struct connection *connection, enum quota quota, uint64_t size, struct client_resource **ret,
		    struct error *err)
{
	int r = quota_check(connection, QUOTA_RESOURCES, 1, err);
	if (r == 0)
		r = quota_check(connection, quota, size, err);
	if (r < 0)
		return r;

	struct client_resource *resource = *ret = malloc(sizeof *resource);
	if (!resource)
		return error_no_memory(err);
	*resource = (struct client_resource){ connection_get(connection), .references = 1, .quota = quota,
					      .charged = size };
	quota_take(connection, QUOTA_RESOURCES, 1);
	quota_take(connection, quota, size);
	return 0;
}

static void resource_free(struct client_resource *resource)
{
	struct connection *connection = resource->connection;

	quota_give_back(connection, QUOTA_RESOURCES, 1);
	quota_give_back(connection, resource->quota, resource->charged);
	free(resource);
	connection_put(connection);
}

static void count_buffer(const struct client_resource *resource, int change)
{
	struct stats *stats = &resource->connection->server->stats;
	uint64_t *bytes = resource->memory.kind == MEMORY_HOST ? &stats->host_buffer_bytes : &stats->gpu_buffer_bytes;

	if (resource->event || !resource->id)
		return;
	stats->buffers += (uint64_t)change;
	*bytes += (uint64_t)change * resource->memory.size;
}

void resource_publish(struct client_resource *resource, uint64_t id)
{
	resource->id = resource->connection->last_resource_id = id;
	TAILQ_INSERT_TAIL(&resource->connection->resources, resource, link);
	count_buffer(resource, 1);
}

/* ---- Host buffers, on a pool thread ---- */

static uint64_t piece_size(const struct backend *backend)
{
	return backend->host_piece_bytes ? backend->host_piece_bytes : UINT64_MAX;
}

int resource_share_piece(struct client_resource *resource, struct error *err)
{
	struct backend *backend = resource->connection->server->backend;
	const uint64_t done = resource->memory.size, size = MIN(resource->charged - done, piece_size(backend));
	struct memory piece;

	int r = backend->ops->share_host(backend, (char *)resource->mapping + done, size, &piece, err);
	if (r == 0 && done == 0)
		resource->memory = piece;
	else if (r == 0)
		resource->memory.size += size;
	resource->shared_bytes = resource->memory.size;
	return r;
}

static void release_last_piece(struct client_resource *resource, struct backend *backend)
{
	const uint64_t end = resource->shared_bytes, start = (end - 1) / piece_size(backend) * piece_size(backend);
	const struct memory piece = { resource->memory.address + start, end - start, MEMORY_HOST,
				      (char *)resource->mapping + start };

	backend->ops->release(backend, &piece);
	resource->shared_bytes = start;
}

/* ---- Closing ---- */

void reaper_init(struct reaper *reaper)
{
	TAILQ_INIT(&reaper->queue);
}

/* On a pool thread. A host buffer may need several steps. */
static void close_step(uv_work_t *work)
{
	struct client_resource *resource = work->data;
	struct backend *backend = resource->connection->server->backend;

	if (resource->event)
		backend->ops->event_close(backend, resource->event);
	else if (resource->shared_bytes)
		release_last_piece(resource, backend);
	else if (resource->memory.size)
		backend->ops->release(backend, &resource->memory);
	if (resource->mapping && !resource->shared_bytes)
		munmap(resource->mapping, resource->charged);
}

static void reap_first(struct server *server);

static void end_closing(struct client_resource *resource)
{
	count_buffer(resource, -1);
	if (resource->release_command) {
		connection_reply(resource->connection, DONE(resource->release_command));
		connection_settle(resource->connection);
	}
	resource_free(resource);
}

static void on_step_done(uv_work_t *work, int status)
{
	struct client_resource *resource = work->data;
	struct server *server = resource->connection->server;

	server->watchdog.closings.ended++;
	TAILQ_REMOVE(&server->reaper.queue, resource, link);
	if (resource->shared_bytes)
		TAILQ_INSERT_TAIL(&server->reaper.queue, resource, link);
	else
		end_closing(resource);
	if (!TAILQ_EMPTY(&server->reaper.queue))
		reap_first(server);
}

static void reap_first(struct server *server)
{
	server->watchdog.closings.begun++;
	server->reaper.work.data = TAILQ_FIRST(&server->reaper.queue);
	uv_queue_work(&server->loop, &server->reaper.work, close_step, on_step_done);
}

void resource_put(struct client_resource *resource)
{
	if (!resource || --resource->references)
		return;

	if (!resource->event && !resource->mapping && !resource->memory.size) { /* it was never opened */
		resource_free(resource);
		return;
	}

	struct server *server = resource->connection->server;
	TAILQ_INSERT_TAIL(&server->reaper.queue, resource, link);
	if (TAILQ_FIRST(&server->reaper.queue) == resource)
		reap_first(server);
}

static struct client_resource *find(struct connection *connection, uint64_t id)
{
	struct client_resource *resource;

	TAILQ_FOREACH (resource, &connection->resources, link)
		if (resource->id == id)
			break;
	return resource;
}

struct client_resource *resource_get(struct connection *connection, uint64_t id)
{
	struct client_resource *resource = find(connection, id);

	if (resource)
		resource->references++;
	return resource;
}

static void unlist(struct client_resource *resource)
{
	TAILQ_REMOVE(&resource->connection->resources, resource, link);
	resource_put(resource);
}

int resource_release(struct connection *connection, uint64_t command, uint64_t id, struct error *err)
{
	struct client_resource *resource = find(connection, id);

	if (!resource)
		return error_because(err, -ENOENT, REASON_NO_RESOURCE,
				     "this connection has no buffer or event %" PRIu64, id);
	resource->release_command = command;
	connection_owe(connection);
	unlist(resource);
	return 0;
}

void resources_drop(struct connection *connection)
{
	for (struct client_resource *resource = TAILQ_FIRST(&connection->resources), *next; resource; resource = next) {
		next = TAILQ_NEXT(resource, link);
		unlist(resource);
	}
}
