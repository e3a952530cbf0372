/* What libmoe asks of the CUDA driver. Every function leaves the thread's current context as it found it, and in a
 * forked child those that free something leave the driver alone. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/error.h"
#include "proto/uuid.h"

#define GPU_HANDLE_SIZE 64

struct client_gpu;

int client_gpu_open(const uint8_t uuid[GPU_UUID_SIZE], struct client_gpu **ret, struct error *err);

/* Opens the GPU of the calling thread's current context. */
int client_gpu_open_current(struct client_gpu **ret, struct error *err);

/* Takes a further reference. Each needs a client_gpu_close(). */
struct client_gpu *client_gpu_hold(struct client_gpu *gpu);
void client_gpu_close(struct client_gpu *gpu);

bool client_gpu_is_same(const struct client_gpu *a, const struct client_gpu *b);

/* Zeroed memory that can be exported without exposing a neighbour. */
int client_gpu_alloc(struct client_gpu *gpu, size_t size, void **ret, struct error *err);
void client_gpu_free(struct client_gpu *gpu, void *data);

/* Gives the handle of the allocation that holds the range, and the range's offset in it. */
int client_gpu_export(struct client_gpu *gpu, void *data, size_t size, uint8_t ret_handle[GPU_HANDLE_SIZE],
		      uint64_t *ret_offset, struct error *err);

int client_gpu_map(struct client_gpu *gpu, int fd, size_t size, bool is_writable, void **ret, struct error *err);
void client_gpu_unmap(struct client_gpu *gpu, void *data, size_t size);

/* Registers host memory with the driver, unless someone has done so, and gives its address on the GPU. Only the caller
 * for which that is new unpins it. */
int client_gpu_pin(struct client_gpu *gpu, void *data, size_t size, uint64_t *ret_address, bool *ret_is_new,
		   struct error *err);
void client_gpu_unpin(struct client_gpu *gpu, void *data);

int client_gpu_upload(struct client_gpu *gpu, void *device, const void *host, size_t size, struct error *err);
int client_gpu_download(struct client_gpu *gpu, void *host, const void *device, size_t size, struct error *err);

int client_gpu_event_create(struct client_gpu *gpu, void **ret, uint8_t ret_handle[GPU_HANDLE_SIZE], struct error *err);
int client_gpu_event_record(struct client_gpu *gpu, void *event, void *stream, struct error *err);
void client_gpu_event_destroy(struct client_gpu *gpu, void *event);
