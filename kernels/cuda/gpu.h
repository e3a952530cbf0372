/* One GPU: its context, its streams and moed's kernels on it. */
#pragma once

#include "kernels/backend.h"
#include "kernels/cuda/properties.h"

/* One thread queues its work on these. */
struct stream_pair {
	CUstream main;
	CUstream beside; /* for the shared expert */
	CUevent handover;
};

struct gpu {
	struct gpu_properties properties;
	CUcontext context;
	CUmodule module, hopper_module;
	CUfunction kernels[KERNEL_COUNT];
	struct stream_pair streams; /* All work that this struct is passed to goes here. A copy may be given another. */
	CUstream side_stream;	    /* This clears new buffers and copies rows, without waiting for a batch. */
};

struct launch {
	enum kernel kernel;
	uint64_t blocks;
	uint32_t shared_bytes;
	CUstream stream;
	bool chained; /* to the kernel before it; see await_turn() */
};

/* *gpu starts zeroed, and needs gpu_close() even if this fails. */
int gpu_open(struct gpu *gpu, uint32_t ordinal, struct error *err);
void gpu_close(struct gpu *gpu);

/* *streams starts zeroed, and needs stream_pair_close() even if the opening fails. */
int stream_pair_open(struct stream_pair *streams, struct error *err);
void stream_pair_close(const struct stream_pair *streams);

/* Loads its kernels. Returns -ENOTSUP if this GPU or this build has none. */
int gpu_load_tactic(struct gpu *gpu, enum tactic tactic, struct error *err);

/* Makes the context current in the calling thread, as everything below needs. */
int gpu_enter(const struct gpu *gpu, struct error *err);

/* `params` is the kernel's parameter struct, and is copied. */
int gpu_launch(const struct gpu *gpu, const struct launch *launch, void *params, struct error *err);

/* Makes one of the two streams wait for what the other has been given so far. */
int gpu_hand_over(const struct gpu *gpu, CUstream from, CUstream to, struct error *err);

/* These wait for a stream or for the streams even after a failure, so that nothing queued outlives the memory it uses.
 * They return `result`, with *err untouched, unless the wait found the first error or a worse one. */
int stream_drain(CUstream stream, int result, struct error *err);
int gpu_drain(const struct gpu *gpu, int result, struct error *err);

/* This is context_ops.move_rows(). */
int gpu_move_rows(const struct gpu *gpu, const struct row_move *moves, size_t n, struct error *err);

/* These allocate GPU memory, and host memory that kernels can address. Both explain a shortage with the sizes. */
int gpu_alloc(uint64_t bytes, struct memory *ret, struct error *err);
int gpu_alloc_pinned(uint64_t bytes, struct memory *ret, struct error *err);

/* Frees either kind. It accepts a zeroed struct. */
void gpu_free(const struct memory *memory);
