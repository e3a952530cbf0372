/* One GPU: its context, its streams and moed's kernels on it. */
#pragma once

#include "common/cuda_driver.h"
#include "kernels/cuda/plan.h"

struct gpu {
	CUdevice device;
	CUcontext context;
	CUmodule module, hopper_module;
	enum tactic tactic; /* that batches are planned for */
	CUfunction kernels[KERNEL_COUNT];
	CUstream stream;      /* of all work that this struct is passed to */
	CUstream load_stream; /* takes its place in a copy, for loading beside a batch */
	CUstream side_stream; /* clears new buffers, without waiting for a batch */
	struct device_limits limits;
	int major, minor; /* compute capability */
	char name[80];
	CUuuid uuid;
};

/* Host memory that kernels can address. */
struct pinned {
	uint8_t *host;
	CUdeviceptr device;
};

/* *gpu starts zeroed, and needs gpu_close() even if this fails. */
int gpu_open(struct gpu *gpu, uint32_t ordinal, struct error *err);
void gpu_close(struct gpu *gpu);

/* Loads its kernels. Returns -ENOTSUP if this GPU or this build has none. */
int gpu_use_tactic(struct gpu *gpu, enum tactic tactic, struct error *err);

/* Makes the context current in the calling thread, as everything below needs. */
int gpu_enter(const struct gpu *gpu, struct error *err);

/* Queues a kernel on gpu->stream. `params` is its parameter struct, and is copied. */
int gpu_launch(const struct gpu *gpu, enum kernel kernel, uint64_t blocks, uint32_t shared_bytes, void *params,
	       struct error *err);

/* Waits for gpu->stream even after a failure, so that nothing queued outlives the memory it uses. Returns `result`,
 * with *err untouched, unless the wait found the first error or a worse one. */
int gpu_drain(const struct gpu *gpu, int result, struct error *err);

/* Both explain a shortage with the sizes. */
int gpu_alloc(uint64_t bytes, CUdeviceptr *ret, struct error *err);
int gpu_alloc_pinned(uint64_t bytes, struct pinned *ret, struct error *err);

/* Both accept what was never allocated, if it is zero. */
void gpu_free(CUdeviceptr address);
void gpu_free_pinned(const struct pinned *pinned);
