#include "kernels/cuda/gpu.h"

#include "common/util.h"

#define CHAINING_PTX 90 /* the first target that has await_turn() */
#define MIB (1024.0 * 1024.0)

/* The fatbins, which the build turns into arrays. The second is there only in a build for compute capability 9.0. */
extern const unsigned long long cuda_module_image[];
extern const unsigned long long cuda_hopper_image[];

#if HAVE_HOPPER
static const void *const hopper_image = cuda_hopper_image;
#else
static const void *const hopper_image = NULL;
#endif

static int load_kernels(struct gpu *gpu, CUmodule *module, const void *image, enum kernel first, enum kernel end,
			struct error *err)
{
	int r = CUDA_CALL(err, ModuleLoadData, module, image);

	for (enum kernel i = first; r == 0 && i < end; i++) {
		r = CUDA_CALL(err, ModuleGetFunction, &gpu->kernels[i], *module, kernel_table[i].name);
		if (r == 0)
			r = CUDA_CALL(err, FuncSetAttribute, gpu->kernels[i],
				      CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
				      (int)plan_launch(i, 1, &gpu->properties.limits).shared_bytes);
	}
	if (r < 0)
		error_prefix(err, "cannot load the kernels on %s (sm_%d%d)", gpu->properties.name,
			     gpu->properties.major, gpu->properties.minor);
	return r;
}

int stream_pair_open(struct stream_pair *streams, struct error *err)
{
	int r = CUDA_CALL(err, StreamCreate, &streams->main, CU_STREAM_NON_BLOCKING);

	if (r == 0)
		r = CUDA_CALL(err, StreamCreate, &streams->beside, CU_STREAM_NON_BLOCKING);
	if (r == 0)
		r = CUDA_CALL(err, EventCreate, &streams->handover, CU_EVENT_DISABLE_TIMING);
	return r;
}

void stream_pair_close(const struct stream_pair *streams)
{
	if (streams->handover)
		cu.EventDestroy(streams->handover);
	if (streams->beside)
		cu.StreamDestroy(streams->beside);
	if (streams->main)
		cu.StreamDestroy(streams->main);
}

int gpu_open(struct gpu *gpu, uint32_t ordinal, struct error *err)
{
	int r = gpu_find(&gpu->properties, ordinal, err);

	if (r == 0)
		r = CUDA_CALL(err, DevicePrimaryCtxRetain, &gpu->context, gpu->properties.device);
	if (r == 0)
		r = gpu_enter(gpu, err);
	if (r == 0)
		r = load_kernels(gpu, &gpu->module, cuda_module_image, 0, KERNEL_FIRST_HOPPER, err);
	if (r == 0)
		r = stream_pair_open(&gpu->streams, err);
	if (r == 0)
		r = CUDA_CALL(err, StreamCreate, &gpu->side_stream, CU_STREAM_NON_BLOCKING);
	return r;
}

/* A newer GPU may be running code that the driver made from PTX for an older one. Such kernels would not wait. */
static int check_chaining(const struct gpu *gpu, enum tactic tactic, struct error *err)
{
	int target;

	int r = CUDA_CALL(err, FuncGetAttribute, &target, CU_FUNC_ATTRIBUTE_PTX_VERSION, gpu->kernels[KERNEL_PREPARE]);
	if (r == 0 && target < CHAINING_PTX)
		return error_set(err, -ENOTSUP, "the tactic %s needs a build with %d%d among its gpu_archs",
				 tactic_names[tactic], gpu->properties.major, gpu->properties.minor);
	return r;
}

int gpu_load_tactic(struct gpu *gpu, enum tactic tactic, struct error *err)
{
	const bool hopper = tactic >= TACTIC_WGMMA;

	if (tactic == TACTIC_MMA_SYNC)
		return 0;
	if (hopper ? !gpu_is_hopper(&gpu->properties) : gpu->properties.major < 9)
		return error_set(err, -ENOTSUP, "the tactic %s needs compute capability 9.0%s, and %s has %d.%d",
				 tactic_names[tactic], hopper ? "" : " or newer", gpu->properties.name,
				 gpu->properties.major, gpu->properties.minor);
	if (hopper && !hopper_image)
		return error_set(err, -ENOTSUP, "the tactic %s needs a build with 90 among its gpu_archs",
				 tactic_names[tactic]);

	int r = check_chaining(gpu, tactic, err);
	if (r < 0 || !hopper || gpu->hopper_module)
		return r;
	r = load_kernels(gpu, &gpu->hopper_module, hopper_image, KERNEL_FIRST_HOPPER, KERNEL_COUNT, err);
	if (r < 0 && gpu->hopper_module) {
		cu.ModuleUnload(gpu->hopper_module);
		gpu->hopper_module = NULL;
	}
	return r;
}

void gpu_close(struct gpu *gpu)
{
	if (!gpu->context)
		return;
	gpu_enter(gpu, NULL);
	if (gpu->side_stream)
		cu.StreamDestroy(gpu->side_stream);
	stream_pair_close(&gpu->streams);
	if (gpu->hopper_module)
		cu.ModuleUnload(gpu->hopper_module);
	if (gpu->module)
		cu.ModuleUnload(gpu->module);
	cu.DevicePrimaryCtxRelease(gpu->properties.device);
}

int gpu_enter(const struct gpu *gpu, struct error *err)
{
	return CUDA_CALL(err, CtxSetCurrent, gpu->context);
}

int gpu_launch(const struct gpu *gpu, const struct launch *launch, void *params, struct error *err)
{
	const struct kernel_info *info = &kernel_table[launch->kernel];
	CUlaunchAttribute chained = { CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
				      .value.programmaticStreamSerializationAllowed = 1 };
	const CUlaunchConfig config = {
		(unsigned)launch->blocks, 1, 1, info->threads, 1, 1, launch->shared_bytes, launch->stream, &chained,
		launch->chained,
	};

	/* Grids are one-dimensional, since only x goes past 65,535. */
	if (launch->blocks > INT32_MAX)
		return error_set(err, -E2BIG, "%s would need %llu blocks", info->name,
				 (unsigned long long)launch->blocks);
	return cuda_check(cu.LaunchKernelEx(&config, gpu->kernels[launch->kernel], &params, NULL), info->name, err);
}

int gpu_hand_over(const struct gpu *gpu, CUstream from, CUstream to, struct error *err)
{
	int r = CUDA_CALL(err, EventRecord, gpu->streams.handover, from);

	return r < 0 ? r : CUDA_CALL(err, StreamWaitEvent, to, gpu->streams.handover, 0);
}

int stream_drain(CUstream stream, int result, struct error *err)
{
	struct error late;

	int r = CUDA_CALL(&late, StreamSynchronize, stream);
	if (r < 0 && (result == 0 || (r == -ENOTRECOVERABLE && result != r)))
		return error_set(err, r, "%s", late.message);
	return result;
}

int gpu_drain(const struct gpu *gpu, int result, struct error *err)
{
	if (result < 0) /* The main stream may not have been made to wait for this one. */
		cu.StreamSynchronize(gpu->streams.beside);
	return stream_drain(gpu->streams.main, result, err);
}

int gpu_move_rows(const struct gpu *gpu, const struct row_move *moves, size_t n, struct error *err)
{
	int r = gpu_enter(gpu, err);
	if (r < 0)
		return r;
	for (size_t i = 0; r == 0 && i < n; i++) {
		struct move_params params = { moves[i], DIV_ROUND_UP(moves[i].columns, ROW_BLOCK_COLUMNS) };
		const uint64_t blocks = (uint64_t)moves[i].rows * params.blocks_per_row;

		r = gpu_launch(gpu, &(struct launch){ KERNEL_MOVE, blocks, .stream = gpu->streams.main }, &params, err);
	}
	return gpu_drain(gpu, r, err);
}

int gpu_alloc(uint64_t bytes, struct memory *ret, struct error *err)
{
	size_t free_bytes, total_bytes;
	CUdeviceptr address;

	int r = CUDA_CALL(err, MemAlloc, &address, bytes);
	if (r == -ENOMEM && cu.MemGetInfo(&free_bytes, &total_bytes) == CUDA_SUCCESS)
		return error_set(err, r, "%.1f MiB of GPU memory are needed, but %.1f of %.1f MiB are free",
				 (double)bytes / MIB, (double)free_bytes / MIB, (double)total_bytes / MIB);
	if (r == 0)
		*ret = (struct memory){ address, bytes, MEMORY_OWN };
	return r;
}

int gpu_alloc_pinned(uint64_t bytes, struct memory *ret, struct error *err)
{
	CUdeviceptr address;
	void *host;

	int r = CUDA_CALL(err, MemHostAlloc, &host, bytes, CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_PORTABLE);
	if (r < 0) {
		error_prefix(err, "cannot pin %.1f MiB of host memory", (double)bytes / MIB);
		return r;
	}
	r = CUDA_CALL(err, MemHostGetDevicePointer, &address, host, 0);
	if (r < 0)
		cu.MemFreeHost(host);
	else
		*ret = (struct memory){ address, bytes, MEMORY_OWN_HOST, host };
	return r;
}

void gpu_free(const struct memory *memory)
{
	if (memory->kind == MEMORY_OWN)
		cu.MemFree(memory->address);
	else if (memory->kind == MEMORY_OWN_HOST)
		cu.MemFreeHost(memory->host);
}
