/* One GPU: its context, its streams and moed's kernels on it. */
#pragma once

#include "kernels/cuda/card.h"

/* Where one thread queues its work. */
struct track {
	CUstream stream;
	CUstream beside; /* for the shared expert */
	CUevent handover;
};

struct gpu {
	struct card card;
	CUcontext context;
	CUmodule module, hopper_module;
	CUfunction kernels[KERNEL_COUNT];
	struct track track;	 /* of all work that this struct is passed to */
	struct track load_track; /* takes its place in a copy, for loading beside a batch */
	CUstream side_stream;	 /* clears new buffers, without waiting for a batch */
};

struct launch {
	enum kernel kernel;
	uint64_t blocks;
	uint32_t shared_bytes;
	CUstream stream;
	bool chained; /* to the kernel before it; see await_turn() */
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
int gpu_load_tactic(struct gpu *gpu, enum tactic tactic, struct error *err);

/* Makes the context current in the calling thread, as everything below needs. */
int gpu_enter(const struct gpu *gpu, struct error *err);

/* `params` is the kernel's parameter struct, and is copied. */
int gpu_launch(const struct gpu *gpu, const struct launch *launch, void *params, struct error *err);

/* Makes one of the track's streams wait for what the other has been given so far. */
int gpu_hand_over(const struct gpu *gpu, CUstream from, CUstream to, struct error *err);

/* Waits for the track even after a failure, so that nothing queued outlives the memory it uses. Returns `result`,
 * with *err untouched, unless the wait found the first error or a worse one. */
int gpu_drain(const struct gpu *gpu, int result, struct error *err);

/* Both explain a shortage with the sizes. */
int gpu_alloc(uint64_t bytes, CUdeviceptr *ret, struct error *err);
int gpu_alloc_pinned(uint64_t bytes, struct pinned *ret, struct error *err);

/* Both accept what was never allocated, if it is zero. */
void gpu_free(CUdeviceptr address);
void gpu_free_pinned(const struct pinned *pinned);
