#include "daemon/net/opening.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util.h"
#include "daemon/buffers/memfd.h"
#include "daemon/net/closer.h"
#include "daemon/server.h"
#include "proto/uuid.h"

struct opening {
	TAILQ_ENTRY(opening) link;
	struct client_resource *resource;
	uint64_t command;
	enum quota quota; /* that the size counts against */
	uint64_t offset, size;
	uint8_t handle[IPC_HANDLE_SIZE];
	int client_fd, reply_fd;

	uv_work_t work;
	bool in_pool;
	int (*step)(struct opening *opening, struct backend *backend); /* the next, for a pool thread */
	struct error error;
	const struct error *abort;

	/* While reply_fd waits for the client to read its earlier replies. */
	struct timeout retry;
	uint64_t opened_ns;
};

/* ---- Steps, on a pool thread ---- */

static int share_piece(struct opening *opening, struct backend *backend)
{
	return resource_share_piece(opening->resource, &opening->error);
}

static int map_memfd(struct opening *opening, struct backend *backend, int fd)
{
	void *data = mmap(NULL, opening->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (data == MAP_FAILED)
		return error_errno(&opening->error, "cannot map the buffer for reading and writing");
	opening->resource->mapping = data;
	opening->step = share_piece;
	return share_piece(opening, backend);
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

static void run_step(uv_work_t *work)
{
	struct opening *opening = container_of(work, struct opening, work);

	opening->error.code = opening->step(opening, opening->resource->connection->server->backend);
	if (opening->client_fd >= 0)
		close(opening->client_fd);
	opening->client_fd = -1;
}

/* ---- On the loop ---- */

static void on_step_done(uv_work_t *work, int status);

static void queue_step(struct opening *opening)
{
	struct server *server = opening->resource->connection->server;

	opening->in_pool = true;
	server->watchdog.openings.begun++;
	uv_queue_work(&server->loop, &opening->work, run_step, on_step_done);
}

/* Frees the opening, and starts the connection's next if it is its turn. A NULL failure stands for success. */
static void finish(struct opening *opening, const struct error *failure)
{
	struct connection *connection = opening->resource->connection;
	struct opening *next = opening == TAILQ_FIRST(&connection->openings) ? TAILQ_NEXT(opening, link) : NULL;

	TAILQ_REMOVE(&connection->openings, opening, link);
	timeout_clear(&opening->retry);
	connection->queued--;
	connection_settle(connection);
	if (failure) {
		connection_refuse(connection, opening->command, failure);
		resource_put(opening->resource);
	}
	if (opening->client_fd >= 0)
		close_later(opening->client_fd);
	if (opening->reply_fd >= 0)
		close(opening->reply_fd);
	free(opening);
	if (next)
		queue_step(next);
}

static void answer(struct timeout *retry)
{
	struct opening *opening = container_of(retry, struct opening, retry);
	struct connection *connection = opening->resource->connection;
	Moe__Resource out = MOE__RESOURCE__INIT;
	const Moe__Reply *reply = REPLY(opening->command, RESOURCE, resource, &out);
	int r = 0;

	out.id = connection->last_resource_id + 1;
	out.size = opening->resource->memory.size;
	if (opening->reply_fd < 0)
		connection_reply(connection, reply);
	else
		r = connection_pass_fd(connection, reply, opening->reply_fd, &opening->error);

	if (r == -EAGAIN) {
		uint64_t now = now_ns();

		timeout_set(retry, &connection->server->timeouts, now + poll_pause_ns(now - opening->opened_ns));
	} else {
		if (r == 0)
			resource_publish(opening->resource, out.id);
		finish(opening, r < 0 ? &opening->error : NULL);
	}
}

static void on_step_done(uv_work_t *work, int status)
{
	struct opening *opening = container_of(work, struct opening, work);
	const struct client_resource *resource = opening->resource;
	struct server *server = resource->connection->server;
	const struct error error = opening->error;

	opening->in_pool = false;
	server->watchdog.openings.ended++;
	if (error.code < 0) {
		finish(opening, &error);
		server_check_device(server, &error);
	} else if (opening->abort) {
		finish(opening, opening->abort);
	} else if (opening->reply_fd >= resource->connection->channel.fd_limit) {
		finish(opening, &(struct error){ -EMFILE, OUT_OF_DESCRIPTORS, REASON_DAEMON_LIMIT });
	} else if (resource->mapping && resource->shared_bytes < opening->size) {
		queue_step(opening);
	} else {
		opening->opened_ns = now_ns();
		answer(&opening->retry);
	}
}

/* From the last to the first, so that none is started only to be aborted. */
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

/* Returns a copy of a client's descriptor. */
static int keep_fd(const struct connection *connection, int fd, struct error *err)
{
	int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);

	if (copy >= 0 && copy < connection->channel.fd_limit)
		return copy;
	if (copy >= 0)
		close(copy);
	return error_because(err, -EMFILE, REASON_DAEMON_LIMIT, OUT_OF_DESCRIPTORS);
}

static int start_opening(struct connection *connection, const struct opening *plan, struct error *err)
{
	struct opening *opening = malloc(sizeof *opening);
	if (!opening)
		return error_no_memory(err);
	*opening = *plan;
	opening->reply_fd = -1;
	opening->retry.fire = answer;

	int r = resource_create(connection, plan->quota, plan->size, &opening->resource, err);
	if (r == 0 && plan->client_fd >= 0)
		r = opening->client_fd = keep_fd(connection, plan->client_fd, err);
	if (r < 0) {
		resource_put(opening->resource);
		free(opening);
		return r;
	}

	TAILQ_INSERT_TAIL(&connection->openings, opening, link);
	connection->queued++;
	connection_owe(connection);
	if (opening == TAILQ_FIRST(&connection->openings))
		queue_step(opening);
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
		plan->step = open_client_memfd;
		plan->client_fd = fd;
		return memfd_check(fd, &plan->size, err);
	case MOE__ADD_BUFFER__SOURCE_NEW_MEMFD:
		plan->step = open_new_memfd;
		plan->size = add->new_memfd->size;
		return 0;
	case MOE__ADD_BUFFER__SOURCE_CUDA_IPC:
		plan->step = open_cuda_ipc;
		plan->quota = QUOTA_IPC_BYTES;
		plan->offset = add->cuda_ipc->offset;
		plan->size = add->cuda_ipc->size;
		return take_ipc_handle(connection, &add->cuda_ipc->gpu_uuid, &add->cuda_ipc->handle, plan, err);
	case MOE__ADD_BUFFER__SOURCE_NEW_CUDA_VMM:
		plan->step = open_cuda_vmm;
		plan->quota = QUOTA_VMM_BYTES;
		plan->size = add->new_cuda_vmm->size;
		return check_gpu(connection, MOE__FEATURE__FEATURE_CUDA_VMM, &add->new_cuda_vmm->gpu_uuid, err);
	default:
		return error_set(err, -EINVAL, "the buffer has no source");
	}
}

int opening_add_buffer(struct connection *connection, uint64_t command, const Moe__AddBuffer *add, int fd,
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

int opening_add_event(struct connection *connection, uint64_t command, const Moe__AddEvent *add, struct error *err)
{
	struct opening plan = { .step = open_event, .command = command, .quota = QUOTA_IPC_BYTES, .client_fd = -1 };

	int r = take_ipc_handle(connection, &add->gpu_uuid, &add->handle, &plan, err);
	return r < 0 ? r : start_opening(connection, &plan, err);
}
