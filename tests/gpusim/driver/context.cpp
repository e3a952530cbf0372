/* The devices and their primary contexts. A fault loses them all, as it can on real ones. */
#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>

#include "tests/gpusim/driver/driver.h"

struct CUctx_st {
	unsigned references;
};

namespace gpusim
{
namespace
{

constexpr unsigned MAX_CONTEXT_DEPTH = 15;

constexpr std::pair<CUdevice_attribute, int> attributes[] = {
	{ CU_DEVICE_ATTRIBUTE_WARP_SIZE, WARP_SIZE },
	{ CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, MAX_THREADS },
	{ CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 1536 },
	{ CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, MAX_GRID_X },
	{ CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, MAX_GRID_YZ },
	{ CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, MAX_GRID_YZ },
	{ CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, DEFAULT_SHARED_BYTES },
	{ CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 1 << 20 },
	{ CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, CU_COMPUTEMODE_DEFAULT },
	{ CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING, 1 },
	{ CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1 },
	{ CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, 1 },
	{ CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM, 1 },
	{ CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1 },
	{ CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED, 1 },
	{ CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED, 1 },
	{ CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 0 },
};

bool initialised;
uint64_t identity;
int devices;
CUctx_st primaries[MAX_DEVICES];
CUresult sticky;
/* The default TLS model would put a thread's stack of contexts on the heap, where GCC 12's LeakSanitizer now and then
 * misreads its bounds and crashes. */
__attribute__((tls_model("initial-exec"))) thread_local uint8_t depth, stack[MAX_CONTEXT_DEPTH];

bool exists(CUdevice device)
{
	return device >= 0 && device < devices;
}

bool is_context(CUcontext context)
{
	return context >= primaries && context < primaries + devices;
}

unsigned count_references()
{
	unsigned sum = 0;

	for (const CUctx_st &context : primaries)
		sum += context.references;
	return sum;
}

} // namespace

bool is_hopper()
{
	return knob("GPUSIM_HOPPER", 0);
}

/* Compute capability 8.9 has the tightest limit of those that moed supports. */
size_t shared_bytes_limit()
{
	return is_hopper() ? MAX_SHARED_BYTES : 99 << 10;
}

CUresult check_initialised()
{
	return initialised ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult check_context()
{
	if (!initialised)
		return CUDA_ERROR_NOT_INITIALIZED;
	if (!depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	return primary_context()->references ? sticky : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult sticky_error()
{
	return sticky;
}

void poison_context(CUresult error)
{
	sticky = error;
}

CUcontext primary_context()
{
	return &primaries[current_device()];
}

CUdevice current_device()
{
	return depth ? stack[depth - 1] : 0;
}

uint64_t device_identity()
{
	return identity;
}

CUresult api::Init(unsigned flags)
{
	if (flags)
		return CUDA_ERROR_INVALID_VALUE;
	if (!knob("GPUSIM_DEVICES", 1))
		return CUDA_ERROR_NO_DEVICE;
	if (!std::exchange(initialised, true)) {
		identity = knob("GPUSIM_UUID", 0);
		devices = int(std::min<uint64_t>(knob("GPUSIM_DEVICES", 1), MAX_DEVICES));
	}
	return CUDA_SUCCESS;
}

CUresult api::DriverGetVersion(int *ret)
{
	*ret = CUDA_VERSION;
	return CUDA_SUCCESS;
}

CUresult api::DeviceGetCount(int *ret)
{
	*ret = devices;
	return CUDA_SUCCESS;
}

CUresult api::DeviceGet(CUdevice *ret, int ordinal)
{
	if (!exists(ordinal))
		return CUDA_ERROR_INVALID_DEVICE;
	*ret = ordinal;
	return CUDA_SUCCESS;
}

CUresult api::DeviceGetName(char *name, int size, CUdevice device)
{
	if (!exists(device))
		return CUDA_ERROR_INVALID_DEVICE;
	if (size <= 0)
		return CUDA_ERROR_INVALID_VALUE;
	snprintf(name, size, "gpusim stand-in (not a GPU)");
	return CUDA_SUCCESS;
}

CUresult api::DeviceGetUuid(CUuuid *ret, CUdevice device)
{
	if (!exists(device))
		return CUDA_ERROR_INVALID_DEVICE;
	*ret = { "gpusim" };
	for (size_t i = 0; i < sizeof identity; i++)
		ret->bytes[sizeof ret->bytes - 1 - i] = static_cast<char>((identity + device) >> 8 * i);
	return CUDA_SUCCESS;
}

CUresult api::DeviceGetAttribute(int *ret, CUdevice_attribute attribute, CUdevice device)
{
	if (!exists(device))
		return CUDA_ERROR_INVALID_DEVICE;

	std::map<CUdevice_attribute, int> all(std::begin(attributes), std::end(attributes));
	all[CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT] = int(knob("GPUSIM_MULTIPROCESSORS", 4));
	all[CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR] = is_hopper() ? 9 : 8;
	all[CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR] = is_hopper() ? 0 : 9;
	all[CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN] = int(shared_bytes_limit());
	all[CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR] = int(shared_bytes_limit()) + 1024;
	if (all.count(attribute)) {
		*ret = all[attribute];
		return CUDA_SUCCESS;
	}
	fprintf(stderr, "gpusim: device attribute %d is not modelled\n", attribute);
	return CUDA_ERROR_INVALID_VALUE;
}

CUresult api::DevicePrimaryCtxRetain(CUcontext *ret, CUdevice device)
{
	if (!exists(device))
		return CUDA_ERROR_INVALID_DEVICE;
	*ret = &primaries[device];
	if ((*ret)->references++ == 0)
		trace("context", program_invocation_short_name);
	return CUDA_SUCCESS;
}

CUresult api::DevicePrimaryCtxRelease(CUdevice device)
{
	if (!exists(device))
		return CUDA_ERROR_INVALID_DEVICE;
	if (primaries[device].references == 1)
		wait_for_all_streams();
	if (!primaries[device].references)
		return CUDA_ERROR_INVALID_CONTEXT;
	primaries[device].references--;
	if (count_references() == 0) {
		reset_streams();
		reset_graphs();
		reset_events();
		reset_modules();
		reset_memory();
	}
	return CUDA_SUCCESS;
}

CUresult api::CtxSetCurrent(CUcontext context)
{
	if (context && !is_context(context))
		return CUDA_ERROR_INVALID_CONTEXT;
	depth -= depth > 0;
	if (context)
		stack[depth++] = context - primaries;
	return CUDA_SUCCESS;
}

CUresult api::CtxPushCurrent(CUcontext context)
{
	if (!is_context(context))
		return context ? CUDA_ERROR_INVALID_CONTEXT : CUDA_ERROR_INVALID_VALUE;
	if (depth == MAX_CONTEXT_DEPTH) {
		fprintf(stderr, "gpusim: %u contexts pushed and not popped\n", depth);
		return CUDA_ERROR_OUT_OF_MEMORY;
	}
	stack[depth++] = context - primaries;
	return CUDA_SUCCESS;
}

CUresult api::CtxPopCurrent(CUcontext *ret)
{
	if (!depth)
		return CUDA_ERROR_INVALID_CONTEXT;
	if (ret)
		*ret = primary_context();
	depth--;
	return CUDA_SUCCESS;
}

CUresult api::CtxGetDevice(CUdevice *ret)
{
	*ret = current_device();
	return CUDA_SUCCESS;
}

CUresult api::CtxSynchronize()
{
	return wait_for_all_streams();
}

} // namespace gpusim
