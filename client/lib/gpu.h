/* What libmoe asks of the CUDA driver. Every function leaves the thread's current context as it found it, and in a
 * forked child those that free something leave the driver alone. */
#pragma once

#include <stddef.h>

#include "common/error.h"
#include "proto/uuid.h"

#define GPU_HANDLE_SIZE 64

struct client_gpu;

int client_gpu_open(const uint8_t uuid[GPU_UUID_SIZE], struct client_gpu **ret, struct error *err);
void client_gpu_close(struct client_gpu *gpu);

/* Zeroed memory that can be exported without exposing a neighbour. */
int client_gpu_alloc(struct client_gpu *gpu, size_t size, void **ret, struct error *err);
void client_gpu_free(struct client_gpu *gpu, void *data);

/* Gives the handle of the allocation that holds the range, and the range's offset in it. */
int client_gpu_export(struct client_gpu *gpu, void *data, size_t size, uint8_t ret_handle[GPU_HANDLE_SIZE],
		      uint64_t *ret_offset, struct error *err);

int client_gpu_map(struct client_gpu *gpu, int fd, size_t size, void **ret, struct error *err);
void client_gpu_unmap(struct client_gpu *gpu, void *data, size_t size);

int client_gpu_upload(struct client_gpu *gpu, void *device, const void *host, size_t size, struct error *err);
int client_gpu_download(struct client_gpu *gpu, void *host, const void *device, size_t size, struct error *err);

int client_gpu_event_create(struct client_gpu *gpu, void **ret, uint8_t ret_handle[GPU_HANDLE_SIZE], struct error *err);
int client_gpu_event_record(struct client_gpu *gpu, void *event, void *stream, struct error *err);
void client_gpu_event_destroy(struct client_gpu *gpu, void *event);
