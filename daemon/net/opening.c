#include "daemon/net/opening.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "daemon/buffers/memfd.h"
#include "daemon/net/closer.h"
#include "daemon/net/net.h"
#include "proto/uuid.h"

struct opening {
	struct connection *connection;
	uint64_t command;
	struct resource_source source;
	struct client_resource *resource;
	TAILQ_ENTRY(opening) link;

	uv_work_t work;
	bool in_pool;
	int result; /* what the latest step returned */
	struct error error;
	const struct error *abort;

	/* A reply that carries a descriptor is retried until the client has read its earlier replies. */
	struct timeout retry;
	uint64_t opened_ns;
};

/* A resource's size counts against this quota. An event has no size. */
static const enum quota size_quotas[] = {
	[RESOURCE_HOST_BUFFER] = QUOTA_HOST_BYTES,
	[RESOURCE_IPC_BUFFER] = QUOTA_IPC_BYTES,
	[RESOURCE_VMM_BUFFER] = QUOTA_VMM_BYTES,
	[RESOURCE_EVENT] = QUOTA_IPC_BYTES,
};

/* ---- Steps ---- */

/* This runs on a pool thread. */
static void run_step(uv_work_t *work)
{
	struct opening *opening = container_of(work, struct opening, work);

	opening->result = resource_open_step(opening->resource, &opening->source, &opening->error);
}

static void on_step_done(uv_work_t *work, int status);

static void queue_step(struct opening *opening)
{
	opening->in_pool = true;
	net_of(opening->connection)->openings.begun++;
	uv_queue_work(opening->connection->poll.loop, &opening->work, run_step, on_step_done);
}

/* Frees the opening, and starts the connection's next if it is its turn. A NULL failure stands for success. */
static void finish(struct opening *opening, const struct error *failure)
{
	struct connection *connection = opening->connection;
	struct opening *next = opening == TAILQ_FIRST(&connection->openings) ? TAILQ_NEXT(opening, link) : NULL;

	TAILQ_REMOVE(&connection->openings, opening, link);
	timeout_clear(&opening->retry);
	connection->queued--;
	if (failure) {
		connection_refuse(connection, opening->command, failure);
		resource_put(opening->resource);
	}
	if (opening->source.client_fd >= 0)
		close_later(opening->source.client_fd);
	if (opening->source.new_fd >= 0)
		close(opening->source.new_fd);
	free(opening);
	if (next)
		queue_step(next);
	connection_end_command(connection);
}

static void answer(struct timeout *retry)
{
	struct opening *opening = container_of(retry, struct opening, retry);
	struct connection *connection = opening->connection;
	Moe__Resource out = MOE__RESOURCE__INIT;
	const Moe__Reply *reply = REPLY(opening->command, RESOURCE, resource, &out);
	int r = 0;

	out.id = connection->resources.last_id + 1;
	out.size = opening->resource->memory.size;
	if (opening->source.new_fd < 0)
		connection_reply(connection, reply);
	else
		r = connection_pass_fd(connection, reply, opening->source.new_fd, &opening->error);

	if (r == -EAGAIN) {
		uint64_t now = now_ns();

		timeout_set(retry, &net_of(connection)->timeouts, now + poll_pause_ns(now - opening->opened_ns));
	} else {
		if (r == 0)
			resource_publish(opening->resource);
		finish(opening, r < 0 ? &opening->error : NULL);
	}
}

static void on_step_done(uv_work_t *work, int status)
{
	struct opening *opening = container_of(work, struct opening, work);
	struct net *net = net_of(opening->connection);

	opening->in_pool = false;
	net->openings.ended++;
	if (opening->result < 0) {
		const struct error error = opening->error;

		finish(opening, &error);
		watchdog_check_error(net->watchdog, &error);
	} else if (opening->abort) {
		finish(opening, opening->abort);
	} else if (opening->source.new_fd >= opening->connection->channel.fd_limit) {
		finish(opening, &(struct error){ -EMFILE, OUT_OF_DESCRIPTORS, REASON_DAEMON_LIMIT });
	} else if (opening->result > 0) {
		queue_step(opening);
	} else {
		opening->opened_ns = now_ns();
		answer(&opening->retry);
	}
}

/* The openings end from the last to the first, so that none is started only to be aborted. */
void openings_abort(struct connection *connection, const struct error *reason)
{
	for (struct opening *opening = TAILQ_LAST(&connection->openings, openings), *before; opening;
	     opening = before) {
		before = TAILQ_PREV(opening, openings, link);
		if (opening->in_pool)
			opening->abort = reason;
		else
			finish(opening, reason);
	}
}

/* ---- Commands ---- */

void opening_on_resource_closed(const struct client_resource *resource)
{
	struct connection *connection = container_of(resource->table, struct connection, resources);

	quota_give_back(&connection->quota, QUOTA_RESOURCES, 1);
	quota_give_back(&connection->quota, size_quotas[resource->kind], resource->size);
	if (resource->release_command) {
		connection_reply(connection, DONE(resource->release_command));
		connection_end_command(connection);
	}
	connection_put(connection);
}

/* On success, the opening has taken over source->client_fd. */
static int start_opening(struct connection *connection, uint64_t command, const struct resource_source *source,
			 struct error *err)
{
	int r = quota_check(&connection->quota, QUOTA_RESOURCES, 1, err);
	if (r == 0)
		r = quota_check(&connection->quota, size_quotas[source->kind], source->size, err);
	if (r < 0)
		return r;

	struct opening *opening = malloc(sizeof *opening);
	struct client_resource *resource = opening ? resource_new(&connection->resources, source) : NULL;
	if (!resource) {
		free(opening);
		return error_no_memory(err);
	}
	quota_take(&connection->quota, QUOTA_RESOURCES, 1);
	quota_take(&connection->quota, size_quotas[source->kind], source->size);
	connection_get(connection); /* The resource holds this reference until it is closed. */

	*opening = (struct opening){ connection, command, *source, resource, .retry = { answer } };
	TAILQ_INSERT_TAIL(&connection->openings, opening, link);
	connection->queued++;
	connection_begin_command(connection);
	if (opening == TAILQ_FIRST(&connection->openings))
		queue_step(opening);
	return 0;
}

static int check_gpu(const struct connection *connection, Moe__Feature feature, const ProtobufCBinaryData *uuid,
		     struct error *err)
{
	const struct device *device = connection->resources.pool->device;

	if (!(connection->features & feature))
		return error_set(err, -ENOTSUP, "%s was not agreed in the hello",
				 feature == MOE__FEATURE__FEATURE_CUDA_IPC ? "CUDA IPC" : "CUDA VMM");
	if (uuid->len != GPU_UUID_SIZE)
		return error_set(err, -EINVAL, "a GPU's UUID has %d bytes, not %zu", GPU_UUID_SIZE, uuid->len);
	if (memcmp(uuid->data, device->uuid, GPU_UUID_SIZE) != 0)
		return error_set(err, -ENODEV, "the client is on %s, and the daemon on %s",
				 uuid_format(uuid->data).text, uuid_format(device->uuid).text);
	return 0;
}

static int take_ipc_handle(const struct connection *connection, const ProtobufCBinaryData *uuid,
			   const ProtobufCBinaryData *handle, struct resource_source *source, struct error *err)
{
	int r = check_gpu(connection, MOE__FEATURE__FEATURE_CUDA_IPC, uuid, err);
	if (r < 0)
		return r;
	if (handle->len != IPC_HANDLE_SIZE)
		return error_set(err, -EINVAL, "a CUDA IPC handle has %d bytes, not %zu", IPC_HANDLE_SIZE, handle->len);
	memcpy(source->handle, handle->data, IPC_HANDLE_SIZE);
	return 0;
}

static int read_buffer_source(const struct connection *connection, const Moe__AddBuffer *add, int fd,
			      struct resource_source *source, struct error *err)
{
	switch (add->source_case) {
	case MOE__ADD_BUFFER__SOURCE_CLIENT_MEMFD:
		source->client_fd = fd;
		return memfd_check(fd, &source->size, err);
	case MOE__ADD_BUFFER__SOURCE_NEW_MEMFD:
		source->size = add->new_memfd->size;
		return 0;
	case MOE__ADD_BUFFER__SOURCE_CUDA_IPC:
		source->kind = RESOURCE_IPC_BUFFER;
		source->offset = add->cuda_ipc->offset;
		source->size = add->cuda_ipc->size;
		return take_ipc_handle(connection, &add->cuda_ipc->gpu_uuid, &add->cuda_ipc->handle, source, err);
	case MOE__ADD_BUFFER__SOURCE_NEW_CUDA_VMM:
		source->kind = RESOURCE_VMM_BUFFER;
		source->size = add->new_cuda_vmm->size;
		return check_gpu(connection, MOE__FEATURE__FEATURE_CUDA_VMM, &add->new_cuda_vmm->gpu_uuid, err);
	default:
		return error_set(err, -EINVAL, "the buffer has no source");
	}
}

int opening_add_buffer(struct connection *connection, uint64_t command, const Moe__AddBuffer *add, int *fd,
		       struct error *err)
{
	struct resource_source source = { RESOURCE_HOST_BUFFER, .client_fd = -1, .new_fd = -1 };

	int r = read_buffer_source(connection, add, *fd, &source, err);
	if (r < 0)
		return r;
	if (source.size == 0)
		return error_set(err, -EINVAL, "a buffer cannot be empty");
	r = start_opening(connection, command, &source, err);
	if (r == 0 && source.client_fd >= 0)
		*fd = -1;
	return r;
}

int opening_add_event(struct connection *connection, uint64_t command, const Moe__AddEvent *add, struct error *err)
{
	struct resource_source source = { RESOURCE_EVENT, .client_fd = -1, .new_fd = -1 };

	int r = take_ipc_handle(connection, &add->gpu_uuid, &add->handle, &source, err);
	return r < 0 ? r : start_opening(connection, command, &source, err);
}

int opening_release(struct connection *connection, uint64_t command, uint64_t id, struct error *err)
{
	struct client_resource *resource = resource_find(&connection->resources, id);

	if (!resource)
		return error_because(err, -ENOENT, REASON_NO_RESOURCE,
				     "this connection has no buffer or event %" PRIu64, id);
	resource->release_command = command;
	connection_begin_command(connection);
	resource_remove(resource);
	return 0;
}
