/* Takes the place of the files that call the driver, in a build without CUDA. No GPU can be opened, so nothing reaches
 * the other functions. */
#include "client/lib/direct_gpu.h"
#include "client/lib/stream_link.h"

static int unsupported(struct error *err)
{
	return error_set(err, -ENOTSUP, "libmoe was built without CUDA; use a host buffer");
}

int client_gpu_open(const uint8_t uuid[GPU_UUID_SIZE], struct client_gpu **ret, struct error *err)
{
	return unsupported(err);
}

int client_gpu_open_current(struct client_gpu **ret, struct error *err)
{
	return unsupported(err);
}

struct client_gpu *client_gpu_hold(struct client_gpu *gpu)
{
	return gpu;
}

bool client_gpu_is_same(const struct client_gpu *a, const struct client_gpu *b)
{
	return a == b;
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

int client_gpu_map(struct client_gpu *gpu, int fd, size_t size, bool is_writable, void **ret, struct error *err)
{
	return unsupported(err);
}

void client_gpu_unmap(struct client_gpu *gpu, void *data, size_t size)
{
}

int client_gpu_pin(struct client_gpu *gpu, void *data, size_t size, uint64_t *ret_address, bool *ret_is_new,
		   struct error *err)
{
	return unsupported(err);
}

void client_gpu_unpin(struct client_gpu *gpu, void *data)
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

int stream_link_post(const struct stream_link *link, const struct stream_post *post, void *stream, struct error *err)
{
	return unsupported(err);
}

int stream_link_copy(const struct stream_link *link, uint64_t to, uint64_t from, size_t bytes, void *stream,
		     struct error *err)
{
	return unsupported(err);
}

int stream_link_wait(const struct stream_link *link, void *stream, struct error *err)
{
	return unsupported(err);
}

int stream_link_probe(struct stream_link *link, uint32_t timeout_ms, struct error *err)
{
	return unsupported(err);
}

int gpu_direct_open(struct moe_client *client, struct client_gpu *gpu, struct gpu_direct **ret, struct error *err)
{
	return unsupported(err);
}

void gpu_direct_close(struct gpu_direct *direct)
{
}

int gpu_direct_add(struct gpu_direct *direct, const struct stream_call *call, struct prepared_call *given,
		   struct error *err)
{
	return unsupported(err);
}

int gpu_direct_check_call(const struct gpu_direct *direct, uint32_t id, struct error *err)
{
	return unsupported(err);
}

int gpu_direct_run(struct gpu_direct *direct, uint32_t id, const struct segment *whole, void *stream, struct error *err)
{
	return unsupported(err);
}

int gpu_direct_check(struct gpu_direct *direct, struct error *err)
{
	return unsupported(err);
}
