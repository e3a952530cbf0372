#include "kernels/cuda/guards.h"

#include <inttypes.h>

/* A run of these is neither zero nor NaN in any dtype, which are what kernels pad with. */
#define PATTERN 0xa5

int guards_fill(const struct gpu *gpu, const struct cuda_scratch *scratch, const struct scratch_layout *at,
		struct error *err)
{
	int r = 0;

	for (uint32_t i = 0; i < at->pinned.n_guards; i++)
		memset((uint8_t *)scratch->pinned.host + at->pinned.guards[i], PATTERN, SCRATCH_GUARD_BYTES);
	for (uint32_t i = 0; r == 0 && i < at->device.n_guards; i++)
		r = CUDA_CALL(err, MemsetD8Async, scratch->device.address + at->device.guards[i], PATTERN,
			      SCRATCH_GUARD_BYTES, gpu->streams.main);
	return r < 0 ? gpu_drain(gpu, r, err) : 0;
}

static int check_guard(const uint8_t *guard, const char *memory, uint64_t offset, struct error *err)
{
	for (size_t i = 0; i < SCRATCH_GUARD_BYTES; i++)
		if (guard[i] != PATTERN)
			return error_set(err, -EOVERFLOW,
					 "the batch wrote past the array that ends at byte %" PRIu64
					 " of %s scratch memory; this is a bug in moed",
					 offset, memory);
	return 0;
}

static uint8_t *copy_of_guard(const struct cuda_scratch *scratch, const struct scratch_layout *at, size_t index)
{
	return (uint8_t *)scratch->pinned.host + at->device_guards.offset + index * SCRATCH_GUARD_BYTES;
}

int guards_fetch(const struct gpu *gpu, const struct cuda_scratch *scratch, const struct scratch_layout *at,
		 struct error *err)
{
	int r = 0;

	for (uint32_t i = 0; r == 0 && i < at->device.n_guards; i++)
		r = CUDA_CALL(err, MemcpyDtoHAsync, copy_of_guard(scratch, at, i),
			      scratch->device.address + at->device.guards[i], SCRATCH_GUARD_BYTES, gpu->streams.main);
	return r < 0 ? gpu_drain(gpu, r, err) : 0;
}

int guards_check(const struct cuda_scratch *scratch, const struct scratch_layout *at, struct error *err)
{
	int r = 0;

	for (uint32_t i = 0; r == 0 && i < at->device.n_guards; i++)
		r = check_guard(copy_of_guard(scratch, at, i), "the GPU's", at->device.guards[i], err);
	for (uint32_t i = 0; r == 0 && i < at->pinned.n_guards; i++)
		r = check_guard((uint8_t *)scratch->pinned.host + at->pinned.guards[i], "the pinned",
				at->pinned.guards[i], err);
	return r;
}
