/* The CUDA driver, loaded at run time so that one binary starts with or without it. */
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <stdbool.h>

#include "common/error.h"

/* Each entry is a driver function without its "cu" prefix, and the API version that selects its signature. Asking for
 * the newest version everywhere would be wrong: several functions gained arguments in 13.0. */
#define CUDA_DRIVER_FUNCTIONS(X)                                                                                       \
	X(Init, 2000)                                                                                                  \
	X(DriverGetVersion, 2020)                                                                                      \
	X(GetErrorName, 6000)                                                                                          \
	X(GetErrorString, 6000)                                                                                        \
	X(DeviceGetCount, 2000)                                                                                        \
	X(DeviceGet, 2000)                                                                                             \
	X(DeviceGetName, 2000)                                                                                         \
	X(DeviceGetUuid, 11040)                                                                                        \
	X(DeviceGetAttribute, 2000)                                                                                    \
	X(DevicePrimaryCtxRetain, 7000)                                                                                \
	X(DevicePrimaryCtxRelease, 11000)                                                                              \
	X(CtxSetCurrent, 4000)                                                                                         \
	X(CtxPushCurrent, 4000)                                                                                        \
	X(CtxPopCurrent, 4000)                                                                                         \
	X(CtxGetDevice, 2000)                                                                                          \
	X(CtxSynchronize, 2000)                                                                                        \
	X(ModuleLoadData, 2000)                                                                                        \
	X(ModuleUnload, 2000)                                                                                          \
	X(ModuleGetFunction, 2000)                                                                                     \
	X(FuncSetAttribute, 9000)                                                                                      \
	X(FuncGetAttribute, 2020)                                                                                      \
	X(LaunchKernelEx, 11060)                                                                                       \
	X(LaunchKernel, 4000)                                                                                          \
	X(LaunchHostFunc, 10000)                                                                                       \
	X(StreamCreate, 2000)                                                                                          \
	X(StreamDestroy, 4000)                                                                                         \
	X(StreamSynchronize, 2000)                                                                                     \
	X(StreamQuery, 2000)                                                                                           \
	X(StreamIsCapturing, 10000)                                                                                    \
	X(StreamWaitEvent, 3020)                                                                                       \
	X(StreamWaitValue32, 11070)                                                                                    \
	X(StreamWaitValue64, 11070)                                                                                    \
	X(StreamBatchMemOp, 11070)                                                                                     \
	X(StreamBeginCapture, 10010)                                                                                   \
	X(StreamEndCapture, 10000)                                                                                     \
	X(GraphInstantiateWithFlags, 11040)                                                                            \
	X(GraphLaunch, 10000)                                                                                          \
	X(GraphExecDestroy, 10000)                                                                                     \
	X(GraphDestroy, 10000)                                                                                         \
	X(EventCreate, 2000)                                                                                           \
	X(EventDestroy, 4000)                                                                                          \
	X(EventRecord, 2000)                                                                                           \
	X(EventQuery, 2000)                                                                                            \
	X(EventSynchronize, 2000)                                                                                      \
	X(EventElapsedTime, 2000)                                                                                      \
	X(MemGetInfo, 3020)                                                                                            \
	X(MemAlloc, 3020)                                                                                              \
	X(MemFree, 3020)                                                                                               \
	X(MemGetAddressRange, 3020)                                                                                    \
	X(PointerGetAttribute, 4000)                                                                                   \
	X(MemHostAlloc, 2020)                                                                                          \
	X(MemFreeHost, 2000)                                                                                           \
	X(MemHostRegister, 6050)                                                                                       \
	X(MemHostUnregister, 4000)                                                                                     \
	X(MemHostGetDevicePointer, 3020)                                                                               \
	X(MemcpyHtoDAsync, 3020)                                                                                       \
	X(MemcpyDtoHAsync, 3020)                                                                                       \
	X(MemcpyDtoDAsync, 3020)                                                                                       \
	X(MemcpyAsync, 4000)                                                                                           \
	X(MemsetD32Async, 3020)                                                                                        \
	X(MemsetD8Async, 3020)                                                                                         \
	X(MemsetD2D8Async, 3020)                                                                                       \
	X(IpcGetMemHandle, 4010)                                                                                       \
	X(IpcOpenMemHandle, 11000)                                                                                     \
	X(IpcCloseMemHandle, 4010)                                                                                     \
	X(IpcGetEventHandle, 4010)                                                                                     \
	X(IpcOpenEventHandle, 4010)                                                                                    \
	X(MemGetAllocationGranularity, 10020)                                                                          \
	X(MemCreate, 10020)                                                                                            \
	X(MemRelease, 10020)                                                                                           \
	X(MemExportToShareableHandle, 10020)                                                                           \
	X(MemImportFromShareableHandle, 10020)                                                                         \
	X(MemAddressReserve, 10020)                                                                                    \
	X(MemAddressFree, 10020)                                                                                       \
	X(MemMap, 10020)                                                                                               \
	X(MemUnmap, 10020)                                                                                             \
	X(MemSetAccess, 10020)

struct cuda_driver {
#define X(name, version) PFN_cu##name##_v##version name;
	CUDA_DRIVER_FUNCTIONS(X)
#undef X
};

/* The driver's functions, to be called as cu.MemAlloc(...) once cuda_driver_load() has succeeded. */
extern struct cuda_driver cu;

/* Loads and initialises the driver on the first call, from any thread. Returns -ENODEV if there is no usable one. */
int cuda_driver_load(struct error *err);

/* Returns 0 for CUDA_SUCCESS. Otherwise explains that `what` failed, and returns -ENOMEM, -ENOTRECOVERABLE if this
 * process can never use CUDA again, or -EIO. */
int cuda_check(CUresult result, const char *what, struct error *err);

#define CUDA_CALL(err, name, ...) cuda_check(cu.name(__VA_ARGS__), "cu" #name, err)

/* Maps all of a VMM allocation for `device`. The mapping outlives the handle. */
int cuda_map_vmm(CUmemGenericAllocationHandle handle, size_t size, CUdevice device, bool is_writable, CUdeviceptr *ret,
		 struct error *err);
void cuda_unmap_vmm(CUdeviceptr address, size_t size);

/* Captures what `queue` gives the stream, and makes a graph of it that can be launched. */
int cuda_capture(CUstream stream, int (*queue)(void *context, CUstream stream, struct error *err), void *context,
		 CUgraphExec *ret, struct error *err);
