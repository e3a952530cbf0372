#include "kernels/cuda/gpu.h"

#include "common/util.h"

#define MIN_MAJOR 8 /* for cp.async and BF16 tensor cores */
#define MIB (1024.0 * 1024.0)

/* The fatbins, which the build turns into arrays. The second is there only in a build for compute capability 9.0. */
extern const unsigned long long cuda_module_image[];
extern const unsigned long long cuda_hopper_image[];

#if HAVE_HOPPER
static const void *const hopper_image = cuda_hopper_image;
#else
static const void *const hopper_image = NULL;
#endif

static int find_device(struct gpu *gpu, uint32_t ordinal, struct error *err)
{
	int count;

	int r = cuda_driver_load(err);
	if (r < 0)
		return r;
	r = CUDA_CALL(err, DeviceGetCount, &count);
	if (r < 0)
		return r;
	if (ordinal >= (uint32_t)count)
		return error_set(err, -ENODEV, "there is no cuda:%u: the number of GPUs is %d", ordinal, count);
	return CUDA_CALL(err, DeviceGet, &gpu->device, (int)ordinal);
}

static int describe_device(struct gpu *gpu, struct error *err)
{
	const struct {
		CUdevice_attribute attribute;
		int *value;
	} queries[] = {
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &gpu->major },
		{ CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &gpu->minor },
		{ CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, (int *)&gpu->limits.multiprocessors },
		{ CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, (int *)&gpu->limits.block_shared_bytes },
		{ CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR,
		  (int *)&gpu->limits.multiprocessor_shared_bytes },
	};

	int r = CUDA_CALL(err, DeviceGetName, gpu->name, sizeof gpu->name, gpu->device);
	if (r == 0)
		r = CUDA_CALL(err, DeviceGetUuid, &gpu->uuid, gpu->device);
	for (size_t i = 0; r == 0 && i < ARRAY_SIZE(queries); i++)
		r = CUDA_CALL(err, DeviceGetAttribute, queries[i].value, queries[i].attribute, gpu->device);
	if (r == 0 && gpu->major < MIN_MAJOR)
		return error_set(err, -ENODEV, "%s has compute capability %d.%d, but moed needs %d.0 or newer",
				 gpu->name, gpu->major, gpu->minor, MIN_MAJOR);
	return r;
}

static int load_kernels(struct gpu *gpu, CUmodule *module, const void *image, enum kernel first, enum kernel end,
			struct error *err)
{
	int r = CUDA_CALL(err, ModuleLoadData, module, image);

	for (enum kernel i = first; r == 0 && i < end; i++) {
		r = CUDA_CALL(err, ModuleGetFunction, &gpu->kernels[i], *module, kernel_table[i].name);
		if (r == 0)
			r = CUDA_CALL(err, FuncSetAttribute, gpu->kernels[i],
				      CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
				      (int)plan_launch(i, 1, &gpu->limits).shared_bytes);
	}
	if (r < 0)
		error_prefix(err, "cannot load the kernels on %s (sm_%d%d)", gpu->name, gpu->major, gpu->minor);
	return r;
}

int gpu_open(struct gpu *gpu, uint32_t ordinal, struct error *err)
{
	int r = find_device(gpu, ordinal, err);

	if (r == 0)
		r = describe_device(gpu, err);
	if (r == 0)
		r = CUDA_CALL(err, DevicePrimaryCtxRetain, &gpu->context, gpu->device);
	if (r == 0)
		r = gpu_enter(gpu, err);
	if (r == 0)
		r = load_kernels(gpu, &gpu->module, cuda_module_image, 0, KERNEL_FIRST_HOPPER, err);
	if (r == 0)
		r = CUDA_CALL(err, StreamCreate, &gpu->stream, CU_STREAM_NON_BLOCKING);
	if (r == 0)
		r = CUDA_CALL(err, StreamCreate, &gpu->load_stream, CU_STREAM_NON_BLOCKING);
	if (r == 0)
		r = CUDA_CALL(err, StreamCreate, &gpu->side_stream, CU_STREAM_NON_BLOCKING);
	return r;
}

int gpu_use_tactic(struct gpu *gpu, enum tactic tactic, struct error *err)
{
	gpu->tactic = tactic;
	if (tactic != TACTIC_WGMMA || gpu->hopper_module)
		return 0;
	if (gpu->major != 9 || gpu->minor != 0)
		return error_set(err, -ENOTSUP, "the tactic wgmma needs compute capability 9.0, and %s has %d.%d",
				 gpu->name, gpu->major, gpu->minor);
	if (!hopper_image)
		return error_set(err, -ENOTSUP, "the tactic wgmma needs a build with 90 among its gpu_archs");
	return load_kernels(gpu, &gpu->hopper_module, hopper_image, KERNEL_FIRST_HOPPER, KERNEL_COUNT, err);
}

void gpu_close(struct gpu *gpu)
{
	if (!gpu->context)
		return;
	gpu_enter(gpu, NULL);
	if (gpu->side_stream)
		cu.StreamDestroy(gpu->side_stream);
	if (gpu->load_stream)
		cu.StreamDestroy(gpu->load_stream);
	if (gpu->stream)
		cu.StreamDestroy(gpu->stream);
	if (gpu->hopper_module)
		cu.ModuleUnload(gpu->hopper_module);
	if (gpu->module)
		cu.ModuleUnload(gpu->module);
	cu.DevicePrimaryCtxRelease(gpu->device);
}

int gpu_enter(const struct gpu *gpu, struct error *err)
{
	return CUDA_CALL(err, CtxSetCurrent, gpu->context);
}

int gpu_launch(const struct gpu *gpu, enum kernel kernel, uint64_t blocks, uint32_t shared_bytes, void *params,
	       struct error *err)
{
	const struct kernel_info *info = &kernel_table[kernel];

	/* Grids are one-dimensional, since only x goes past 65,535. */
	if (blocks > INT32_MAX)
		return error_set(err, -E2BIG, "%s would need %llu blocks", info->name, (unsigned long long)blocks);
	return cuda_check(cu.LaunchKernel(gpu->kernels[kernel], (unsigned)blocks, 1, 1, info->threads, 1, 1,
					  shared_bytes, gpu->stream, &params, NULL),
			  info->name, err);
}

int gpu_drain(const struct gpu *gpu, int result, struct error *err)
{
	struct error late;
	int r = CUDA_CALL(&late, StreamSynchronize, gpu->stream);

	if (r < 0 && (result == 0 || (r == -ENOTRECOVERABLE && result != r)))
		return error_set(err, r, "%s", late.message);
	return result;
}

int gpu_alloc(uint64_t bytes, CUdeviceptr *ret, struct error *err)
{
	size_t free_bytes, total_bytes;
	CUdeviceptr address;

	int r = CUDA_CALL(err, MemAlloc, &address, bytes);
	if (r == -ENOMEM && cu.MemGetInfo(&free_bytes, &total_bytes) == CUDA_SUCCESS)
		return error_set(err, r, "%.1f MiB of GPU memory are needed, but %.1f of %.1f MiB are free",
				 (double)bytes / MIB, (double)free_bytes / MIB, (double)total_bytes / MIB);
	if (r == 0)
		*ret = address;
	return r;
}

int gpu_alloc_pinned(uint64_t bytes, struct pinned *ret, struct error *err)
{
	void *host;

	int r = CUDA_CALL(err, MemHostAlloc, &host, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
	if (r < 0) {
		error_prefix(err, "cannot pin %.1f MiB of host memory", (double)bytes / MIB);
		return r;
	}
	r = CUDA_CALL(err, MemHostGetDevicePointer, &ret->device, host, 0);
	if (r < 0) {
		cu.MemFreeHost(host);
		return r;
	}
	ret->host = host;
	return 0;
}

void gpu_free(CUdeviceptr address)
{
	if (address)
		cu.MemFree(address);
}

void gpu_free_pinned(const struct pinned *pinned)
{
	if (pinned->host)
		cu.MemFreeHost(pinned->host);
}
