#include "daemon/server/resource.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util.h"
#include "daemon/server/memfd.h"
#include "daemon/server/server.h"
#include "proto/uuid.h"

/* A resource on its way through the thread pool. */
struct opening {
	uv_work_t work;
	int (*open)(struct opening *opening, struct backend *backend); /* on a pool thread */
	struct resource *resource;
	uint64_t command;
	enum quota quota; /* that the size counts against */
	uint64_t offset, size;
	uint8_t handle[IPC_HANDLE_SIZE];
	int client_fd, reply_fd;
	struct error error;
};

static void resource_free(struct resource *resource)
{
	struct connection *connection = resource->connection;

	quota_give_back(connection, QUOTA_RESOURCES, 1);
	quota_give_back(connection, resource->quota, resource->charged);
	free(resource);
	connection_put(connection);
}

static void count_buffer(const struct resource *resource, int change)
{
	struct stats *stats = &resource->connection->server->stats;
	uint64_t *bytes = resource->memory.kind == MEMORY_HOST ? &stats->host_buffer_bytes : &stats->gpu_buffer_bytes;

	if (resource->event)
		return;
	stats->buffers += (uint64_t)change;
	*bytes += (uint64_t)change * resource->memory.size;
}

/* ---- Closing ---- */

void reaper_init(struct reaper *reaper)
{
	TAILQ_INIT(&reaper->queue);
}

/* On a pool thread. */
static void close_resource(uv_work_t *work)
{
	struct resource *resource = work->data;
	struct backend *backend = resource->connection->server->backend;

	if (resource->event)
		backend->ops->event_close(backend, resource->event);
	else
		backend->ops->release(backend, &resource->memory);
	if (resource->mapping)
		munmap(resource->mapping, resource->charged);
}

static void reap_first(struct server *server);

static void on_closed(uv_work_t *work, int status)
{
	struct resource *resource = work->data;
	struct server *server = resource->connection->server;

	server->watchdog.closings.ended++;
	count_buffer(resource, -1);
	if (resource->release_command) {
		connection_reply(resource->connection, DONE(resource->release_command), -1);
		connection_settle(resource->connection);
	}
	TAILQ_REMOVE(&server->reaper.queue, resource, link);
	if (!TAILQ_EMPTY(&server->reaper.queue))
		reap_first(server);
	resource_free(resource);
}

static void reap_first(struct server *server)
{
	server->watchdog.closings.begun++;
	server->reaper.work.data = TAILQ_FIRST(&server->reaper.queue);
	uv_queue_work(&server->loop, &server->reaper.work, close_resource, on_closed);
}

void resource_put(struct resource *resource)
{
	if (!resource || --resource->references)
		return;

	struct server *server = resource->connection->server;
	TAILQ_INSERT_TAIL(&server->reaper.queue, resource, link);
	if (TAILQ_FIRST(&server->reaper.queue) == resource)
		reap_first(server);
}

static struct resource *find(struct connection *connection, uint64_t id)
{
	struct resource *resource;

	TAILQ_FOREACH (resource, &connection->resources, link)
		if (resource->id == id)
			break;
	return resource;
}

struct resource *resource_get(struct connection *connection, uint64_t id)
{
	struct resource *resource = find(connection, id);

	if (resource)
		resource->references++;
	return resource;
}

static void unlist(struct resource *resource)
{
	TAILQ_REMOVE(&resource->connection->resources, resource, link);
	resource_put(resource);
}

int resource_release(struct connection *connection, uint64_t command, uint64_t id, struct error *err)
{
	struct resource *resource = find(connection, id);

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
	while (!TAILQ_EMPTY(&connection->resources))
		unlist(TAILQ_FIRST(&connection->resources));
}

/* ---- Opening, on a pool thread ---- */

static int map_memfd(struct opening *opening, struct backend *backend, int fd)
{
	void *data = mmap(NULL, opening->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (data == MAP_FAILED)
		return error_errno(&opening->error, "cannot map the buffer for reading and writing");

	int r = backend->ops->share_host(backend, data, opening->size, &opening->resource->memory, &opening->error);
	if (r < 0)
		munmap(data, opening->size);
	else
		opening->resource->mapping = data;
	return r;
}

static int open_client_memfd(struct opening *opening, struct backend *backend)
{
	return map_memfd(opening, backend, opening->client_fd);
}

static int open_new_memfd(struct opening *opening, struct backend *backend)
{
	int fd = memfd_make(opening->size, &opening->error);

	return fd < 0 ? fd : map_memfd(opening, backend, opening->reply_fd = fd);
}

static int open_cuda_ipc(struct opening *opening, struct backend *backend)
{
	return backend->ops->import_ipc(backend, opening->handle, opening->offset, opening->size,
					&opening->resource->memory, &opening->error);
}

static int open_cuda_vmm(struct opening *opening, struct backend *backend)
{
	return backend->ops->create_vmm(backend, opening->size, &opening->resource->memory, &opening->reply_fd,
					&opening->error);
}

static int open_event(struct opening *opening, struct backend *backend)
{
	return backend->ops->event_open(backend, opening->handle, &opening->resource->event, &opening->error);
}

static void open_resource(uv_work_t *work)
{
	struct opening *opening = container_of(work, struct opening, work);

	opening->error.code = opening->open(opening, opening->resource->connection->server->backend);
	if (opening->client_fd >= 0)
		close(opening->client_fd);
}

/* ---- Opening, on the loop ---- */

static void publish(struct resource *resource, uint64_t command, int fd)
{
	struct connection *connection = resource->connection;
	Moe__Resource out = MOE__RESOURCE__INIT;

	count_buffer(resource, 1);
	if (connection->state == CONNECTION_CLOSED) {
		resource_put(resource);
		return;
	}
	out.id = resource->id = ++connection->last_resource_id;
	out.size = resource->memory.size;
	TAILQ_INSERT_TAIL(&connection->resources, resource, link);
	connection_reply(connection, REPLY(command, RESOURCE, resource, &out), fd);
}

static void on_opened(uv_work_t *work, int status)
{
	struct opening *opening = container_of(work, struct opening, work);
	struct connection *connection = opening->resource->connection;

	connection->server->watchdog.openings.ended++;
	connection_settle(connection);
	if (opening->error.code < 0) {
		connection_refuse(connection, opening->command, &opening->error);
		server_check_device(connection->server, &opening->error);
		resource_free(opening->resource);
	} else {
		publish(opening->resource, opening->command, opening->reply_fd);
	}
	if (opening->reply_fd >= 0)
		close(opening->reply_fd);
	free(opening);
}

static int start_opening(struct connection *connection, const struct opening *plan, struct error *err)
{
	int r = quota_check(connection, QUOTA_RESOURCES, 1, err);
	if (r == 0)
		r = quota_check(connection, plan->quota, plan->size, err);
	if (r < 0)
		return r;

	struct opening *opening = malloc(sizeof *opening);
	struct resource *resource = malloc(sizeof *resource);
	int fd = -1;
	if (!opening || !resource || (plan->client_fd >= 0 && (fd = fcntl(plan->client_fd, F_DUPFD_CLOEXEC, 0)) < 0)) {
		r = error_errno(err, "cannot take on the resource");
		free(opening);
		free(resource);
		return r;
	}

	*resource = (struct resource){
		.connection = connection_get(connection), .references = 1, .quota = plan->quota, .charged = plan->size
	};
	quota_take(connection, QUOTA_RESOURCES, 1);
	quota_take(connection, plan->quota, plan->size);
	connection_owe(connection);
	*opening = *plan;
	opening->resource = resource;
	opening->client_fd = fd;
	opening->reply_fd = -1;
	connection->server->watchdog.openings.begun++;
	uv_queue_work(&connection->server->loop, &opening->work, open_resource, on_opened);
	return 0;
}

static int check_gpu(const struct connection *connection, Moe__Feature feature, const ProtobufCBinaryData *uuid,
		     struct error *err)
{
	const struct backend *backend = connection->server->backend;

	if (!(connection->features & feature))
		return error_set(err, -ENOTSUP, "%s was not agreed in the hello",
				 feature == MOE__FEATURE__FEATURE_CUDA_IPC ? "CUDA IPC" : "CUDA VMM");
	if (uuid->len != GPU_UUID_SIZE)
		return error_set(err, -EINVAL, "a GPU's UUID has %d bytes, not %zu", GPU_UUID_SIZE, uuid->len);
	if (memcmp(uuid->data, backend->uuid, GPU_UUID_SIZE) != 0)
		return error_set(err, -ENODEV, "the client is on %s, and the daemon on %s",
				 uuid_format(uuid->data).text, uuid_format(backend->uuid).text);
	return 0;
}

static int take_ipc_handle(const struct connection *connection, const ProtobufCBinaryData *uuid,
			   const ProtobufCBinaryData *handle, struct opening *plan, struct error *err)
{
	int r = check_gpu(connection, MOE__FEATURE__FEATURE_CUDA_IPC, uuid, err);
	if (r < 0)
		return r;
	if (handle->len != IPC_HANDLE_SIZE)
		return error_set(err, -EINVAL, "a CUDA IPC handle has %d bytes, not %zu", IPC_HANDLE_SIZE, handle->len);
	memcpy(plan->handle, handle->data, IPC_HANDLE_SIZE);
	return 0;
}

static int plan_buffer(const struct connection *connection, const Moe__AddBuffer *add, int fd, struct opening *plan,
		       struct error *err)
{
	switch (add->source_case) {
	case MOE__ADD_BUFFER__SOURCE_CLIENT_MEMFD:
		plan->open = open_client_memfd;
		plan->client_fd = fd;
		return memfd_check(fd, &plan->size, err);
	case MOE__ADD_BUFFER__SOURCE_NEW_MEMFD:
		plan->open = open_new_memfd;
		plan->size = add->new_memfd->size;
		return 0;
	case MOE__ADD_BUFFER__SOURCE_CUDA_IPC:
		plan->open = open_cuda_ipc;
		plan->quota = QUOTA_IPC_BYTES;
		plan->offset = add->cuda_ipc->offset;
		plan->size = add->cuda_ipc->size;
		return take_ipc_handle(connection, &add->cuda_ipc->gpu_uuid, &add->cuda_ipc->handle, plan, err);
	case MOE__ADD_BUFFER__SOURCE_NEW_CUDA_VMM:
		plan->open = open_cuda_vmm;
		plan->quota = QUOTA_VMM_BYTES;
		plan->size = add->new_cuda_vmm->size;
		return check_gpu(connection, MOE__FEATURE__FEATURE_CUDA_VMM, &add->new_cuda_vmm->gpu_uuid, err);
	default:
		return error_set(err, -EINVAL, "the buffer has no source");
	}
}

int resource_add_buffer(struct connection *connection, uint64_t command, const Moe__AddBuffer *add, int fd,
			struct error *err)
{
	struct opening plan = { .command = command, .quota = QUOTA_HOST_BYTES, .client_fd = -1 };

	int r = plan_buffer(connection, add, fd, &plan, err);
	if (r < 0)
		return r;
	if (plan.size == 0)
		return error_set(err, -EINVAL, "a buffer cannot be empty");
	return start_opening(connection, &plan, err);
}

int resource_add_event(struct connection *connection, uint64_t command, const Moe__AddEvent *add, struct error *err)
{
	struct opening plan = { .open = open_event, .command = command, .quota = QUOTA_IPC_BYTES, .client_fd = -1 };

	int r = take_ipc_handle(connection, &add->gpu_uuid, &add->handle, &plan, err);
	return r < 0 ? r : start_opening(connection, &plan, err);
}
