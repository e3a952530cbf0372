/* Memory and events that are shared with clients or other ranks. Each function is the backend_ops entry of the same
 * name. */
#pragma once

#include "kernels/cuda/gpu.h"

#define PINNED_PIECE_BYTES ((size_t)8 << 20)

/* What the back end's struct begins with. Nothing in it changes once it is open, so any thread may read it. */
struct gpu_backend {
	struct backend base;
	struct gpu gpu;
};

int gpu_share_host(struct backend *backend, void *data, uint64_t size, struct memory *ret, struct error *err);
int gpu_import_ipc(struct backend *backend, const uint8_t handle[IPC_HANDLE_SIZE], uint64_t offset, uint64_t size,
		   struct memory *ret, struct error *err);
int gpu_create_vmm(struct backend *backend, uint64_t size, struct memory *ret, int *ret_fd, struct error *err);
void gpu_release(struct backend *backend, const struct memory *memory);
int gpu_allocate(struct backend *backend, uint64_t size, struct memory *ret, struct error *err);
int gpu_move_rows(struct backend *backend, const struct row_move *moves, size_t n, struct error *err);
int gpu_copy_rows(struct backend *backend, enum direction direction, const struct row_copy *copies, size_t n,
		  struct error *err);

int gpu_event_open(struct backend *backend, const uint8_t handle[IPC_HANDLE_SIZE], struct backend_event **ret,
		   struct error *err);
int gpu_event_ready(struct backend *backend, struct backend_event *event, struct error *err);
void gpu_event_close(struct backend *backend, struct backend_event *event);
