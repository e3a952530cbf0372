/* The inside of a struct client_gpu, for the files of libmoe that call the CUDA driver. */
#pragma once

#include <stdatomic.h>
#include <unistd.h>

#include "client/lib/gpu.h"
#include "client/lib/own_pid.h"
#include "common/cuda_driver.h"

struct client_gpu {
	pid_t owner;
	atomic_uint references;
	CUdevice device;
	CUcontext context;
	CUstream stream; /* for copies, so that they do not wait for the caller's work */
};

static inline int client_gpu_enter(const struct client_gpu *gpu, struct error *err)
{
	if (gpu->owner != own_pid())
		return error_set(err, -ECHILD, "CUDA cannot be used after fork()");
	return CUDA_CALL(err, CtxPushCurrent, gpu->context);
}

static inline int client_gpu_leave(int result)
{
	cu.CtxPopCurrent(&(CUcontext){ NULL });
	return result;
}

/* Evaluates `work`, which yields 0 or an error, in the GPU's context. */
#define IN_CONTEXT(gpu, err, work)                                                                                     \
	({                                                                                                             \
		int entered = client_gpu_enter(gpu, err);                                                              \
		entered < 0 ? entered : client_gpu_leave(work);                                                        \
	})
