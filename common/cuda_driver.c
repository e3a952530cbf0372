#include "common/cuda_driver.h"

#include <dlfcn.h>
#include <pthread.h>

struct cuda_driver cu;

static struct error load_error;

static int resolve(PFN_cuGetProcAddress_v12000 get, const char *name, int version, void *slot)
{
	CUdriverProcAddressQueryResult status;
	void *function = NULL;
	CUresult result = get(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &status);

	if (result == CUDA_ERROR_STUB_LIBRARY)
		return error_set(&load_error, -ENODEV, "no CUDA driver: libcuda.so.1 is the toolkit's stub");
	if (result != CUDA_SUCCESS || !function) /* a missing function can be reported as success */
		return error_set(&load_error, -ENODEV, "the CUDA driver is too old: it lacks %s", name);
	memcpy(slot, &function, sizeof function);
	return 0;
}

static void load(void)
{
	void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
	if (!library) {
		error_format(&load_error, -ENODEV, "no CUDA driver: %s", dlerror());
		return;
	}

	PFN_cuGetProcAddress_v12000 get = (PFN_cuGetProcAddress_v12000)dlsym(library, "cuGetProcAddress_v2");
	if (!get) {
		error_format(&load_error, -ENODEV, "the CUDA driver is too old: it predates CUDA 12");
		return;
	}

#define X(name, version)                                                                                               \
	if (resolve(get, "cu" #name, version, &cu.name) < 0)                                                           \
		return;
	CUDA_DRIVER_FUNCTIONS(X)
#undef X

	if (CUDA_CALL(&load_error, Init, 0) < 0)
		load_error.code = -ENODEV;
}

int cuda_driver_load(struct error *err)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, load);
	if (load_error.code && err)
		*err = load_error;
	return load_error.code;
}

static int errno_of(CUresult result)
{
	switch (result) {
	case CUDA_ERROR_OUT_OF_MEMORY:
		return -ENOMEM;
	case CUDA_ERROR_ECC_UNCORRECTABLE:
	case CUDA_ERROR_ILLEGAL_ADDRESS:
	case CUDA_ERROR_LAUNCH_TIMEOUT:
	case CUDA_ERROR_ASSERT:
	case CUDA_ERROR_HARDWARE_STACK_ERROR:
	case CUDA_ERROR_ILLEGAL_INSTRUCTION:
	case CUDA_ERROR_MISALIGNED_ADDRESS:
	case CUDA_ERROR_INVALID_ADDRESS_SPACE:
	case CUDA_ERROR_INVALID_PC:
	case CUDA_ERROR_LAUNCH_FAILED:
#if CUDA_VERSION >= 12080
	case CUDA_ERROR_CONTAINED:
	case CUDA_ERROR_TENSOR_MEMORY_LEAK:
#endif
		return -ENOTRECOVERABLE;
	default:
		return -EIO;
	}
}

int cuda_check(CUresult result, const char *what, struct error *err)
{
	const char *name = NULL, *text = NULL;

	if (result == CUDA_SUCCESS)
		return 0;
	cu.GetErrorName(result, &name);
	cu.GetErrorString(result, &text);
	return error_set(err, errno_of(result), "%s failed: %s (%s, %d)", what, text ? text : "unknown error",
			 name ? name : "?", (int)result);
}

int cuda_map_vmm(CUmemGenericAllocationHandle handle, size_t size, CUdevice device, bool is_writable, CUdeviceptr *ret,
		 struct error *err)
{
	const CUmemAccessDesc access = {
		.location = { .type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device },
		.flags = is_writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ,
	};
	CUdeviceptr address;

	int r = CUDA_CALL(err, MemAddressReserve, &address, size, 0, 0, 0);
	if (r < 0)
		return r;
	r = CUDA_CALL(err, MemMap, address, size, 0, handle, 0);
	if (r < 0) {
		cu.MemAddressFree(address, size);
		return r;
	}
	r = CUDA_CALL(err, MemSetAccess, address, size, &access, 1);
	if (r < 0) {
		cuda_unmap_vmm(address, size);
		return r;
	}
	*ret = address;
	return 0;
}

void cuda_unmap_vmm(CUdeviceptr address, size_t size)
{
	cu.MemUnmap(address, size);
	cu.MemAddressFree(address, size);
}

int cuda_capture(CUstream stream, int (*queue)(void *context, CUstream stream, struct error *err), void *context,
		 CUgraphExec *ret, struct error *err)
{
	CUgraph graph = NULL;

	int r = CUDA_CALL(err, StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
	if (r < 0)
		return r;
	r = queue(context, stream, err);

	const CUresult ended = cu.StreamEndCapture(stream, &graph);
	if (r == 0)
		r = cuda_check(ended, "cuStreamEndCapture", err);
	if (r == 0)
		r = CUDA_CALL(err, GraphInstantiateWithFlags, ret, graph, 0);
	if (graph)
		cu.GraphDestroy(graph);
	return r;
}
