/* Takes the place of gpu.c in a build without CUDA. No GPU can be opened, so nothing reaches the other functions. */
#include "client/lib/gpu.h"

static int unsupported(struct error *err)
{
	return error_set(err, -ENOTSUP, "libmoe was built without CUDA; use a host buffer");
}

int client_gpu_open(const uint8_t uuid[GPU_UUID_SIZE], struct client_gpu **ret, struct error *err)
{
	return unsupported(err);
}

void client_gpu_close(struct client_gpu *gpu)
{
}

int client_gpu_alloc(struct client_gpu *gpu, size_t size, void **ret, struct error *err)
{
	return unsupported(err);
}

void client_gpu_free(struct client_gpu *gpu, void *data)
{
}

int client_gpu_export(struct client_gpu *gpu, void *data, size_t size, uint8_t ret_handle[GPU_HANDLE_SIZE],
		      uint64_t *ret_offset, struct error *err)
{
	return unsupported(err);
}

int client_gpu_map(struct client_gpu *gpu, int fd, size_t size, void **ret, struct error *err)
{
	return unsupported(err);
}

void client_gpu_unmap(struct client_gpu *gpu, void *data, size_t size)
{
}

int client_gpu_upload(struct client_gpu *gpu, void *device, const void *host, size_t size, struct error *err)
{
	return unsupported(err);
}

int client_gpu_download(struct client_gpu *gpu, void *host, const void *device, size_t size, struct error *err)
{
	return unsupported(err);
}

int client_gpu_event_create(struct client_gpu *gpu, void **ret, uint8_t ret_handle[GPU_HANDLE_SIZE], struct error *err)
{
	return unsupported(err);
}

int client_gpu_event_record(struct client_gpu *gpu, void *event, void *stream, struct error *err)
{
	return unsupported(err);
}

void client_gpu_event_destroy(struct client_gpu *gpu, void *event)
{
}
