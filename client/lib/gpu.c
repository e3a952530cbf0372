#include "client/lib/gpu.h"

#include <stdlib.h>

#include "client/lib/gpu_context.h"
#include "common/util.h"

/* The driver packs smaller allocations into shared blocks of this size, and an export exposes the whole block. */
#define EXPORT_UNIT ((size_t)2 << 20)

_Static_assert(GPU_HANDLE_SIZE == CU_IPC_HANDLE_SIZE, "the handles are CUDA's");

static int device_uuid(CUdevice device, struct uuid_text *ret, struct error *err)
{
	CUuuid uuid;

	int r = CUDA_CALL(err, DeviceGetUuid, &uuid, device);
	if (r == 0)
		*ret = uuid_format((const uint8_t *)uuid.bytes);
	return r;
}

static int find_device(const uint8_t uuid[GPU_UUID_SIZE], CUdevice *ret, struct error *err)
{
	struct uuid_text wanted = uuid_format(uuid), found = { "no GPU" };
	int count = 0;

	int r = CUDA_CALL(err, DeviceGetCount, &count);
	for (int i = count - 1; i >= 0 && r == 0; i--) {
		r = CUDA_CALL(err, DeviceGet, ret, i);
		if (r == 0)
			r = device_uuid(*ret, &found, err);
		if (r == 0 && strcmp(found.text, wanted.text) == 0)
			return 0;
	}
	if (r < 0)
		return r;
	return error_set(err, -ENODEV,
			 "the daemon is on %s, and this process sees only %s%s; check CUDA_VISIBLE_DEVICES, or use a "
			 "host buffer",
			 wanted.text, found.text, count > 1 ? " and others" : "");
}

static int open_device(CUdevice device, struct client_gpu **ret, struct error *err)
{
	struct client_gpu *gpu = malloc(sizeof *gpu);
	if (!gpu)
		return error_no_memory(err);
	*gpu = (struct client_gpu){ .owner = own_pid(), .references = 1, .device = device };

	int r = CUDA_CALL(err, DevicePrimaryCtxRetain, &gpu->context, device);
	if (r == 0)
		r = IN_CONTEXT(gpu, err, CUDA_CALL(err, StreamCreate, &gpu->stream, CU_STREAM_NON_BLOCKING));
	if (r < 0) {
		client_gpu_close(gpu);
		return r;
	}
	*ret = gpu;
	return 0;
}

int client_gpu_open(const uint8_t uuid[GPU_UUID_SIZE], struct client_gpu **ret, struct error *err)
{
	CUdevice device = 0;

	int r = cuda_driver_load(err);
	if (r == 0)
		r = find_device(uuid, &device, err);
	return r < 0 ? r : open_device(device, ret, err);
}

int client_gpu_open_current(struct client_gpu **ret, struct error *err)
{
	CUdevice device;

	int r = cuda_driver_load(err);
	if (r < 0)
		return r;

	const CUresult result = cu.CtxGetDevice(&device);
	if (result == CUDA_ERROR_INVALID_CONTEXT)
		return error_set(err, -ENODEV, "this thread has no current GPU; call cudaSetDevice() first");
	r = cuda_check(result, "cuCtxGetDevice", err);
	return r < 0 ? r : open_device(device, ret, err);
}

struct client_gpu *client_gpu_hold(struct client_gpu *gpu)
{
	gpu->references++;
	return gpu;
}

bool client_gpu_is_same(const struct client_gpu *a, const struct client_gpu *b)
{
	return a->device == b->device;
}

void client_gpu_close(struct client_gpu *gpu)
{
	if (--gpu->references)
		return;
	if (gpu->stream)
		IN_CONTEXT(gpu, NULL, CUDA_CALL(NULL, StreamDestroy, gpu->stream));
	if (gpu->context && gpu->owner == own_pid())
		cu.DevicePrimaryCtxRelease(gpu->device);
	free(gpu);
}

/* Completes the work that has just been queued on the GPU's stream, if queueing it succeeded. */
static int finish(const struct client_gpu *gpu, int queued, struct error *err)
{
	return queued < 0 ? queued : CUDA_CALL(err, StreamSynchronize, gpu->stream);
}

static int alloc_zeroed(const struct client_gpu *gpu, size_t size, void **ret, struct error *err)
{
	CUdeviceptr address;

	int r = CUDA_CALL(err, MemAlloc, &address, size);
	if (r < 0)
		return r;
	r = finish(gpu, CUDA_CALL(err, MemsetD8Async, address, 0, size, gpu->stream), err);
	if (r < 0)
		cu.MemFree(address);
	else
		*ret = (void *)address;
	return r;
}

int client_gpu_alloc(struct client_gpu *gpu, size_t size, void **ret, struct error *err)
{
	if (size > SIZE_MAX - EXPORT_UNIT)
		return error_set(err, -ENOMEM, "no GPU has %zu bytes", size);
	return IN_CONTEXT(gpu, err, alloc_zeroed(gpu, ROUND_UP(size, EXPORT_UNIT), ret, err));
}

void client_gpu_free(struct client_gpu *gpu, void *data)
{
	IN_CONTEXT(gpu, NULL, CUDA_CALL(NULL, MemFree, (CUdeviceptr)data));
}

static int check_exportable(const struct client_gpu *gpu, CUdeviceptr address, struct error *err)
{
	struct uuid_text ours, theirs;
	int ordinal, capable = 0; /* the driver writes a boolean of unstated width */
	CUdevice device;

	if (cu.PointerGetAttribute(&capable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, address) || !capable)
		return error_set(err, -ENOTSUP,
				 "%#llx is not cudaMalloc() memory, so CUDA cannot export it; copy it into a "
				 "MOE_BUFFER_CUDA_VMM buffer",
				 address);

	int r = CUDA_CALL(err, PointerGetAttribute, &ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address);
	if (r == 0)
		r = CUDA_CALL(err, DeviceGet, &device, ordinal);
	if (r != 0 || device == gpu->device)
		return r;
	if ((r = device_uuid(device, &theirs, err)) < 0 || (r = device_uuid(gpu->device, &ours, err)) < 0)
		return r;
	return error_set(err, -ENODEV, "the memory is on %s, and the daemon on %s", theirs.text, ours.text);
}

static int export_range(const struct client_gpu *gpu, CUdeviceptr address, size_t size, uint8_t *ret_handle,
			uint64_t *ret_offset, struct error *err)
{
	CUipcMemHandle handle;
	CUdeviceptr base;
	size_t allocated;

	int r = check_exportable(gpu, address, err);
	if (r == 0)
		r = CUDA_CALL(err, MemGetAddressRange, &base, &allocated, address);
	if (r != 0)
		return r;

	/* A handle names a whole allocation, even when it is made from a pointer into the middle. */
	*ret_offset = address - base;
	if (size > allocated - *ret_offset)
		return error_set(err, -ERANGE, "%zu bytes at offset %llu do not fit an allocation of %zu", size,
				 address - base, allocated);
	r = CUDA_CALL(err, IpcGetMemHandle, &handle, base);
	if (r == 0)
		memcpy(ret_handle, &handle, sizeof handle);
	return r;
}

int client_gpu_export(struct client_gpu *gpu, void *data, size_t size, uint8_t ret_handle[GPU_HANDLE_SIZE],
		      uint64_t *ret_offset, struct error *err)
{
	return IN_CONTEXT(gpu, err, export_range(gpu, (CUdeviceptr)data, size, ret_handle, ret_offset, err));
}

static int map_fd(const struct client_gpu *gpu, int fd, size_t size, bool is_writable, void **ret, struct error *err)
{
	CUmemGenericAllocationHandle handle;
	CUdeviceptr address;

	int r = CUDA_CALL(err, MemImportFromShareableHandle, &handle, (void *)(intptr_t)fd,
			  CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
	if (r < 0)
		return r;
	r = cuda_map_vmm(handle, size, gpu->device, is_writable, &address, err);
	cu.MemRelease(handle);
	if (r == 0)
		*ret = (void *)address;
	return r;
}

int client_gpu_map(struct client_gpu *gpu, int fd, size_t size, bool is_writable, void **ret, struct error *err)
{
	return IN_CONTEXT(gpu, err, map_fd(gpu, fd, size, is_writable, ret, err));
}

void client_gpu_unmap(struct client_gpu *gpu, void *data, size_t size)
{
	if (client_gpu_enter(gpu, NULL) < 0)
		return;
	cuda_unmap_vmm((CUdeviceptr)data, size);
	client_gpu_leave(0);
}

static int pin(void *data, size_t size, uint64_t *ret_address, bool *ret_is_new, struct error *err)
{
	CUdeviceptr address;

	const CUresult result =
		cu.MemHostRegister(data, size, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
	if (result != CUDA_SUCCESS && result != CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
		return cuda_check(result, "cuMemHostRegister", err);

	int r = CUDA_CALL(err, MemHostGetDevicePointer, &address, data, 0);
	if (r < 0) {
		if (result == CUDA_SUCCESS)
			cu.MemHostUnregister(data);
		return r;
	}
	*ret_address = address;
	*ret_is_new = result == CUDA_SUCCESS;
	return 0;
}

int client_gpu_pin(struct client_gpu *gpu, void *data, size_t size, uint64_t *ret_address, bool *ret_is_new,
		   struct error *err)
{
	return IN_CONTEXT(gpu, err, pin(data, size, ret_address, ret_is_new, err));
}

void client_gpu_unpin(struct client_gpu *gpu, void *data)
{
	IN_CONTEXT(gpu, NULL, CUDA_CALL(NULL, MemHostUnregister, data));
}

int client_gpu_upload(struct client_gpu *gpu, void *device, const void *host, size_t size, struct error *err)
{
	return IN_CONTEXT(
		gpu, err,
		finish(gpu, CUDA_CALL(err, MemcpyHtoDAsync, (CUdeviceptr)device, host, size, gpu->stream), err));
}

int client_gpu_download(struct client_gpu *gpu, void *host, const void *device, size_t size, struct error *err)
{
	return IN_CONTEXT(
		gpu, err,
		finish(gpu, CUDA_CALL(err, MemcpyDtoHAsync, host, (CUdeviceptr)device, size, gpu->stream), err));
}

static int create_event(void **ret, uint8_t *ret_handle, struct error *err)
{
	CUipcEventHandle handle;
	CUevent event;

	int r = CUDA_CALL(err, EventCreate, &event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
	if (r < 0)
		return r;
	r = CUDA_CALL(err, IpcGetEventHandle, &handle, event);
	if (r < 0) {
		cu.EventDestroy(event);
		return r;
	}
	memcpy(ret_handle, &handle, sizeof handle);
	*ret = event;
	return 0;
}

int client_gpu_event_create(struct client_gpu *gpu, void **ret, uint8_t ret_handle[GPU_HANDLE_SIZE], struct error *err)
{
	return IN_CONTEXT(gpu, err, create_event(ret, ret_handle, err));
}

static int record_event(CUevent event, CUstream stream, struct error *err)
{
	CUstreamCaptureStatus capture;

	int r = CUDA_CALL(err, StreamIsCapturing, stream, &capture);
	if (r < 0)
		return r;
	if (capture != CU_STREAM_CAPTURE_STATUS_NONE)
		return error_set(err, -ENOTSUP,
				 "the stream is capturing a CUDA graph, and a replay would not reach the daemon");
	return CUDA_CALL(err, EventRecord, event, stream);
}

int client_gpu_event_record(struct client_gpu *gpu, void *event, void *stream, struct error *err)
{
	return IN_CONTEXT(gpu, err, record_event(event, stream, err));
}

void client_gpu_event_destroy(struct client_gpu *gpu, void *event)
{
	IN_CONTEXT(gpu, NULL, CUDA_CALL(NULL, EventDestroy, event));
}
