#include "kernels/cuda/device.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/budget.h"

_Static_assert(sizeof(CUipcMemHandle) == IPC_HANDLE_SIZE && sizeof(CUipcEventHandle) == IPC_HANDLE_SIZE,
	       "handles are copied whole");

/* The driver has many ways to refuse a handle, and all are the fault of whoever sent it. */
static int refuse_handle(int result, const char *kind, struct error *err)
{
	if (result != -EIO)
		return result;
	error_prefix(err, "the CUDA IPC %s handle is not valid here", kind);
	if (err)
		err->code = -EINVAL;
	return -EINVAL;
}

/* While the driver pins or unpins memory, it holds locks that launches and event queries need. So these calls get only
 * a share of the time. The driver's locks are the whole process's, and so is this budget. */
static struct budget pinning = { .share = 0.25, .burst_ns = 5 * NS_PER_MS };
static pthread_mutex_t pinning_lock = PTHREAD_MUTEX_INITIALIZER;

/* Waits for the budget, and returns what end_pinning() takes. */
static uint64_t begin_pinning(void)
{
	pthread_mutex_lock(&pinning_lock);
	const uint64_t ready_ns = budget_ready_ns(&pinning), now = now_ns();
	pthread_mutex_unlock(&pinning_lock);

	if (ready_ns > now)
		usleep((useconds_t)((ready_ns - now) / NS_PER_US));
	return thread_ns();
}

static void end_pinning(uint64_t began_ns)
{
	pthread_mutex_lock(&pinning_lock);
	budget_spend(&pinning, thread_ns() - began_ns, now_ns());
	pthread_mutex_unlock(&pinning_lock);
}

static int pin(void *data, uint64_t size, struct error *err)
{
	/* Allocating the pages takes most of the time, and none of those locks. A refusal costs only speed. */
	madvise(data, size, MADV_POPULATE_WRITE);

	const uint64_t began_ns = begin_pinning();
	int r = CUDA_CALL(err, MemHostRegister, data, size, CU_MEMHOSTREGISTER_DEVICEMAP | CU_MEMHOSTREGISTER_PORTABLE);
	end_pinning(began_ns);
	return r;
}

static void unpin(void *data)
{
	const uint64_t began_ns = begin_pinning();

	cu.MemHostUnregister(data);
	end_pinning(began_ns);
}

static int share_host(struct device *device, void *data, uint64_t size, struct memory *ret, struct error *err)
{
	CUdeviceptr address;

	int r = gpu_enter(device_gpu(device), err);
	if (r == 0)
		r = pin(data, size, err);
	if (r < 0)
		return r;
	r = CUDA_CALL(err, MemHostGetDevicePointer, &address, data, 0);
	if (r < 0)
		unpin(data);
	else
		*ret = (struct memory){ .address = address, .size = size, .kind = MEMORY_HOST, .host = data };
	return r;
}

static int check_claim(CUdeviceptr opened, uint64_t offset, uint64_t size, struct error *err)
{
	CUdeviceptr base;
	size_t length;

	int r = CUDA_CALL(err, MemGetAddressRange, &base, &length, opened);
	if (r < 0)
		return r;
	length -= opened - base;
	if (size > length || offset > length - size)
		return error_set(err, -ERANGE,
				 "%" PRIu64 " bytes at offset %" PRIu64 " lie outside the CUDA allocation of %zu bytes",
				 size, offset, length);
	return 0;
}

/* The driver counts the opens of one allocation and maps it once, so buffers that share it need no table here: each
 * opens and closes for itself. */
static int import_ipc(struct device *device, const uint8_t handle[IPC_HANDLE_SIZE], uint64_t offset, uint64_t size,
		      struct memory *ret, struct error *err)
{
	CUipcMemHandle name;
	CUdeviceptr opened;

	int r = gpu_enter(device_gpu(device), err);
	if (r < 0)
		return r;
	memcpy(&name, handle, sizeof name);
	r = CUDA_CALL(err, IpcOpenMemHandle, &opened, name, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
	if (r < 0)
		return refuse_handle(r, "memory", err);
	r = check_claim(opened, offset, size, err);
	if (r < 0) {
		cu.IpcCloseMemHandle(opened);
		return r;
	}
	*ret = (struct memory){ .address = opened + offset, .size = size, .kind = MEMORY_CUDA_IPC, .origin = opened };
	return 0;
}

/* The memory may have held another client's data, so it is cleared before an fd for it exists. */
static int map_and_export(const struct gpu *gpu, CUmemGenericAllocationHandle handle, size_t size, struct memory *ret,
			  int *ret_fd, struct error *err)
{
	CUdeviceptr address;

	int r = cuda_map_vmm(handle, size, gpu->properties.device, true, &address, err);
	if (r < 0)
		return r;
	r = CUDA_CALL(err, MemsetD8Async, address, 0, size, gpu->side_stream);
	if (r == 0)
		r = CUDA_CALL(err, StreamSynchronize, gpu->side_stream);
	if (r == 0)
		r = CUDA_CALL(err, MemExportToShareableHandle, ret_fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
			      0);
	if (r < 0) {
		cuda_unmap_vmm(address, size);
		return r;
	}
	*ret = (struct memory){ .address = address, .size = size, .kind = MEMORY_CUDA_VMM };
	return 0;
}

static int create_vmm(struct device *device, uint64_t size, struct memory *ret, int *ret_fd, struct error *err)
{
	const struct gpu *gpu = device_gpu(device);
	const CUmemAllocationProp properties = {
		.type = CU_MEM_ALLOCATION_TYPE_PINNED,
		.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
		.location = { .type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->properties.device },
	};
	CUmemGenericAllocationHandle handle;
	size_t unit;

	int r = gpu_enter(gpu, err);
	if (r < 0)
		return r;
	r = CUDA_CALL(err, MemGetAllocationGranularity, &unit, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
	if (r < 0)
		return r;
	if (size == 0 || size > SIZE_MAX - unit)
		return error_set(err, -EINVAL, "a GPU buffer cannot have %" PRIu64 " bytes", size);

	r = CUDA_CALL(err, MemCreate, &handle, ROUND_UP(size, unit), &properties, 0);
	if (r < 0) {
		error_prefix(err, "cannot make a GPU buffer of %" PRIu64 " bytes", size);
		return r;
	}
	r = map_and_export(gpu, handle, ROUND_UP(size, unit), ret, ret_fd, err);
	cu.MemRelease(handle);
	return r;
}

static int allocate(struct device *device, uint64_t size, struct memory *ret, struct error *err)
{
	int r = gpu_enter(device_gpu(device), err);

	return r < 0 ? r : gpu_alloc(size, ret, err);
}

static int allocate_shared(struct device *device, uint64_t size, struct memory *ret, struct error *err)
{
	int fd = -1;

	int r = create_vmm(device, size, ret, &fd, err);
	if (r != 0)
		return r;
	ret->kind = MEMORY_OWN_SHARED;
	ret->origin = (uint64_t)fd;
	return 0;
}

static int allocate_host(struct device *device, uint64_t size, struct memory *ret, struct error *err)
{
	int r = gpu_enter(device_gpu(device), err);

	return r < 0 ? r : gpu_alloc_pinned(size, ret, err);
}

static void release(struct device *device, const struct memory *memory)
{
	if (memory->size == 0)
		return;
	gpu_enter(device_gpu(device), NULL);
	switch (memory->kind) {
	case MEMORY_HOST:
		unpin(memory->host);
		break;
	case MEMORY_CUDA_IPC:
		cu.IpcCloseMemHandle(memory->origin);
		break;
	case MEMORY_CUDA_VMM:
		cuda_unmap_vmm(memory->address, memory->size);
		break;
	case MEMORY_OWN_SHARED:
		cuda_unmap_vmm(memory->address, memory->size);
		close((int)memory->origin);
		break;
	case MEMORY_OWN:
	case MEMORY_OWN_HOST:
		gpu_free(memory);
		break;
	}
}

/* Rows with gaps between them go one by one. */
static int queue_copy(CUstream stream, enum copy_direction direction, const struct row_copy *copy, struct error *err)
{
	const bool packed = copy->stride == copy->row_bytes;
	const uint64_t pieces = packed ? 1 : copy->rows, bytes = copy->row_bytes * (packed ? copy->rows : 1);
	int r = 0;

	for (uint64_t i = 0; r == 0 && i < pieces; i++) {
		const CUdeviceptr address = copy->address + i * copy->stride;
		char *host = copy->host + i * bytes;

		r = direction == COPY_TO_HOST ? CUDA_CALL(err, MemcpyDtoHAsync, host, address, bytes, stream)
					      : CUDA_CALL(err, MemcpyHtoDAsync, address, host, bytes, stream);
	}
	return r;
}

static int copy_rows(struct device *device, enum copy_direction direction, const struct row_copy *copies, size_t n,
		     struct error *err)
{
	const struct gpu *gpu = device_gpu(device);

	int r = gpu_enter(gpu, err);
	if (r < 0)
		return r;
	for (size_t i = 0; r == 0 && i < n; i++)
		r = queue_copy(gpu->side_stream, direction, &copies[i], err);
	return stream_drain(gpu->side_stream, r, err);
}

static int event_open(struct device *device, const uint8_t handle[IPC_HANDLE_SIZE], struct device_event **ret,
		      struct error *err)
{
	CUipcEventHandle name;
	CUevent event;

	int r = gpu_enter(device_gpu(device), err);
	if (r < 0)
		return r;
	memcpy(&name, handle, sizeof name);
	r = CUDA_CALL(err, IpcOpenEventHandle, &event, name);
	if (r < 0)
		return refuse_handle(r, "event", err);
	*ret = (struct device_event *)event;
	return 0;
}

static int event_ready(struct device *device, struct device_event *event, struct error *err)
{
	int r = gpu_enter(device_gpu(device), err);
	if (r < 0)
		return r;

	CUresult result = cu.EventQuery((CUevent)event);

	if (result == CUDA_ERROR_NOT_READY)
		return 0;
	return result == CUDA_SUCCESS ? 1 : refuse_handle(cuda_check(result, "cuEventQuery", err), "event", err);
}

static void event_close(struct device *device, struct device_event *event)
{
	gpu_enter(device_gpu(device), NULL);
	cu.EventDestroy((CUevent)event);
}

static const struct device_ops gpu_device_ops = {
	allocate, allocate_host, share_host, import_ipc,  create_vmm,
	release,  copy_rows,	 event_open, event_ready, event_close,
};

static const struct device_ops sharing_ops = {
	allocate_shared, allocate_host, share_host, import_ipc,	 create_vmm,
	release,	 copy_rows,	event_open, event_ready, event_close,
};

int gpu_device_share(struct gpu_device *device, struct error *err)
{
	struct memory trial;

	int r = allocate_shared(&device->base, 1, &trial, err);
	if (r != 0)
		return r;
	release(&device->base, &trial);
	device->base.ops = &sharing_ops;
	return 0;
}

int gpu_device_open(struct gpu_device *device, uint32_t ordinal, struct error *err)
{
	const struct gpu_properties *properties = &device->gpu.properties;
	struct device *base = &device->base;

	int r = gpu_open(&device->gpu, ordinal, err);
	*base = (struct device){ &gpu_device_ops, .is_gpu = true, .ordinal = ordinal };
	base->host_piece_bytes = properties->uses_host_addresses ? PINNED_PIECE_BYTES : 0;
	snprintf(base->name, sizeof base->name, "cuda:%u", ordinal);
	memcpy(base->uuid, properties->uuid.bytes, sizeof base->uuid);
	return r;
}
