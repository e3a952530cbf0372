#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "client/lib/client.h"
#include "common/util.h"

/* CUDA leaves it undefined what happens if exported memory is freed under the importer, so rather leak it. */
static void buffer_free(struct moe_buffer *buffer, bool daemon_holds_it)
{
	struct client_gpu *gpu = buffer->resource.handle.client->gpu;

	if (buffer->pinned_by) {
		client_gpu_unpin(buffer->pinned_by, buffer->data);
		client_gpu_close(buffer->pinned_by);
	}
	if (buffer->data && buffer->kind == MOE_BUFFER_HOST)
		munmap(buffer->data, buffer->mapped);
	else if (buffer->data && buffer->kind == MOE_BUFFER_CUDA_VMM)
		client_gpu_unmap(gpu, buffer->data, buffer->mapped);
	else if (buffer->data && !buffer->wrapped && !daemon_holds_it)
		client_gpu_free(gpu, buffer->data);
	rpc_clear(buffer->resource.handle.client, &buffer->resource.release);
	free(buffer);
}

static void destroy_buffer(struct client_handle *handle)
{
	struct moe_buffer *buffer = container_of(handle, struct moe_buffer, resource.handle);

	client_handle_remove(handle);
	buffer_free(buffer, buffer->kind != MOE_BUFFER_CUDA_IPC ||
				    remote_resource_release(&buffer->resource, NULL) == -ETIMEDOUT);
}

/* mmap() accepts a range that passes the end of a file, and a later access there would raise SIGBUS. */
int map_shared_memory(int fd, size_t size, void **ret, struct error *err)
{
	struct stat status;

	if (fstat(fd, &status) < 0)
		return error_errno(err, "cannot examine the daemon's descriptor");
	if ((size_t)status.st_size < size)
		return error_set(err, -EPROTO, "the daemon reports a buffer of %zu bytes, but its memory has %zu", size,
				 (size_t)status.st_size);

	void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (data == MAP_FAILED)
		return error_errno(err, "cannot map shared memory");
	*ret = data;
	return 0;
}

static int map_shared(struct moe_buffer *buffer, int fd, struct error *err)
{
	if (fd < 0)
		return error_set(err, -EMFILE, "cannot take the buffer's descriptor: too many files are open");
	if (buffer->mapped < buffer->size)
		return error_set(err, -EPROTO, "the daemon made a buffer of %zu bytes, but %zu were asked for",
				 buffer->mapped, buffer->size);
	if (buffer->kind == MOE_BUFFER_CUDA_VMM)
		return client_gpu_map(buffer->resource.handle.client->gpu, fd, buffer->mapped, true, &buffer->data,
				      err);
	return map_shared_memory(fd, buffer->mapped, &buffer->data, err);
}

/* The memory is behind a descriptor: `fd`, or else the one in the reply. */
static int add_shared(struct moe_buffer *buffer, Moe__Command *command, int fd, struct error *err)
{
	struct rpc rpc;

	int r = remote_resource_add(&buffer->resource, command, fd, &rpc, err);
	if (r < 0)
		return r;
	buffer->mapped = rpc.reply->resource->size;
	if (fd >= 0)
		buffer->size = buffer->mapped;
	r = map_shared(buffer, fd >= 0 ? fd : rpc.fd, err);
	rpc_clear(buffer->resource.handle.client, &rpc);
	return r;
}

static int add_host(struct moe_buffer *buffer, int fd, struct error *err)
{
	Moe__ClientMemfd ours = MOE__CLIENT_MEMFD__INIT;
	Moe__NewMemfd theirs = MOE__NEW_MEMFD__INIT;

	if (fd >= 0)
		return add_shared(buffer, ADD_BUFFER(CLIENT_MEMFD, client_memfd, &ours), fd, err);
	theirs.size = buffer->size;
	return add_shared(buffer, ADD_BUFFER(NEW_MEMFD, new_memfd, &theirs), -1, err);
}

static int add_cuda_vmm(struct moe_buffer *buffer, struct error *err)
{
	struct moe_client *client = buffer->resource.handle.client;
	Moe__NewCudaVmm vmm = MOE__NEW_CUDA_VMM__INIT;

	vmm.gpu_uuid = GPU_UUID(client);
	vmm.size = buffer->size;
	int r = client_need_gpu(client, MOE__FEATURE__FEATURE_CUDA_VMM, err);
	return r < 0 ? r : add_shared(buffer, ADD_BUFFER(NEW_CUDA_VMM, new_cuda_vmm, &vmm), -1, err);
}

static int add_cuda_ipc(struct moe_buffer *buffer, struct error *err)
{
	struct moe_client *client = buffer->resource.handle.client;
	Moe__CudaIpc ipc = MOE__CUDA_IPC__INIT;
	uint8_t handle[GPU_HANDLE_SIZE];
	struct rpc rpc;

	ipc.gpu_uuid = GPU_UUID(client);
	ipc.handle = (ProtobufCBinaryData){ sizeof handle, handle };
	ipc.size = buffer->size;

	int r = client_need_gpu(client, MOE__FEATURE__FEATURE_CUDA_IPC, err);
	if (r == 0 && !buffer->wrapped)
		r = client_gpu_alloc(client->gpu, buffer->size, &buffer->data, err);
	if (r == 0)
		r = client_gpu_export(client->gpu, buffer->data, buffer->size, handle, &ipc.offset, err);
	if (r == 0)
		r = remote_resource_add(&buffer->resource, ADD_BUFFER(CUDA_IPC, cuda_ipc, &ipc), -1, &rpc, err);
	if (r == 0)
		rpc_clear(client, &rpc);
	return r;
}

static int buffer_new(struct moe_client *client, struct moe_buffer plan, int fd, struct moe_buffer **ret,
		      struct error *err)
{
	if (plan.size == 0 && fd < 0)
		return error_set(err, -EINVAL, "a buffer cannot be empty");

	struct moe_buffer *buffer = malloc(sizeof *buffer);
	if (!buffer)
		return error_no_memory(err);
	*buffer = plan;
	buffer->resource = REMOTE_RESOURCE_INIT(client);

	int r;
	if (plan.kind == MOE_BUFFER_HOST)
		r = add_host(buffer, fd, err);
	else if (plan.kind == MOE_BUFFER_CUDA_IPC)
		r = add_cuda_ipc(buffer, err);
	else if (plan.kind == MOE_BUFFER_CUDA_VMM)
		r = add_cuda_vmm(buffer, err);
	else
		r = error_set(err, -ENOTSUP, "unknown kind of buffer %d", (int)plan.kind);
	if (r < 0) {
		buffer_free(buffer, remote_resource_release(&buffer->resource, NULL) == -ETIMEDOUT || r == -ETIMEDOUT);
		return r;
	}
	client_handle_add(&buffer->resource.handle, client, destroy_buffer);
	*ret = buffer;
	return 0;
}

int moe_buffer_create(struct moe_client *client, enum moe_buffer_kind kind, size_t size, struct moe_buffer **ret,
		      struct moe_error *err)
{
	return buffer_new(client, (struct moe_buffer){ .kind = kind, .size = size }, -1, ret, as_error(err));
}

int moe_buffer_wrap_memfd(struct moe_client *client, int fd, struct moe_buffer **ret, struct moe_error *err)
{
	if (fcntl(fd, F_GETFD) < 0)
		return error_errno(as_error(err), "cannot share descriptor %d", fd);
	return buffer_new(client, (struct moe_buffer){ .kind = MOE_BUFFER_HOST }, fd, ret, as_error(err));
}

int moe_buffer_wrap_cuda(struct moe_client *client, void *device_pointer, size_t size, struct moe_buffer **ret,
			 struct moe_error *err)
{
	struct moe_buffer plan = { .kind = MOE_BUFFER_CUDA_IPC, .wrapped = true, .data = device_pointer, .size = size };

	return buffer_new(client, plan, -1, ret, as_error(err));
}

int moe_buffer_release(struct moe_buffer *buffer, struct moe_error *err)
{
	if (!buffer)
		return 0;

	int r = remote_resource_release(&buffer->resource, as_error(err));
	if (r != -ETIMEDOUT) {
		client_handle_remove(&buffer->resource.handle);
		buffer_free(buffer, false);
	}
	return r;
}

int buffer_reach_from(struct moe_buffer *buffer, struct client_gpu *gpu, uint64_t *ret_address, struct error *err)
{
	struct moe_client *client = buffer->resource.handle.client;
	bool is_new = false;

	if (buffer->kind != MOE_BUFFER_HOST) {
		if (!client_gpu_is_same(gpu, client->gpu))
			return error_set(
				err, -ENODEV,
				"the buffer is on the daemon's GPU, and the mailbox on another; use a host buffer");
		*ret_address = (uintptr_t)buffer->data;
		return 0;
	}

	pthread_mutex_lock(&client->gpu_lock);
	int r = client_gpu_pin(gpu, buffer->data, buffer->mapped, ret_address, &is_new, err);
	if (is_new && !buffer->pinned_by)
		buffer->pinned_by = client_gpu_hold(gpu);
	pthread_mutex_unlock(&client->gpu_lock);
	return r;
}

void *moe_buffer_data(const struct moe_buffer *buffer)
{
	return buffer->data;
}

size_t moe_buffer_size(const struct moe_buffer *buffer)
{
	return buffer->size;
}

static int check_access(const struct moe_buffer *buffer, size_t offset, size_t size, struct error *err)
{
	if (size > buffer->size || offset > buffer->size - size)
		return error_set(err, -ERANGE, "%zu bytes at offset %zu do not fit a buffer of %zu", size, offset,
				 buffer->size);
	return client_check_process(buffer->resource.handle.client, err);
}

int moe_buffer_write(struct moe_buffer *buffer, size_t offset, const void *data, size_t size, struct moe_error *err)
{
	int r = check_access(buffer, offset, size, as_error(err));
	if (r < 0 || size == 0)
		return r;
	if (buffer->kind != MOE_BUFFER_HOST)
		return client_gpu_upload(buffer->resource.handle.client->gpu, (char *)buffer->data + offset, data, size,
					 as_error(err));
	memcpy((char *)buffer->data + offset, data, size);
	return 0;
}

int moe_buffer_read(struct moe_buffer *buffer, size_t offset, void *data, size_t size, struct moe_error *err)
{
	int r = check_access(buffer, offset, size, as_error(err));
	if (r < 0 || size == 0)
		return r;
	if (buffer->kind != MOE_BUFFER_HOST)
		return client_gpu_download(buffer->resource.handle.client->gpu, data, (char *)buffer->data + offset,
					   size, as_error(err));
	memcpy(data, (char *)buffer->data + offset, size);
	return 0;
}
