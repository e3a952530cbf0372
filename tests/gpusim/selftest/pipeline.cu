#include <ptx_sm90.cuh>

#include "kernels/cuda/descriptor.h"
#include "tests/gpusim/selftest/pipeline.h"

#define FLAWED(name) (args.flaw == Flaw::name)

constexpr uint32_t GROUP = 128, STAGE_BYTES = A_BYTES + B_BYTES, RESULTS = PIPELINE_STAGES * STAGE_BYTES;
constexpr uint32_t BARRIERS = RESULTS + GROUP * sizeof(float);

DEVICE uint32_t stage_of(uint32_t step)
{
	return shared_address(shared_memory()) + step % PIPELINE_STAGES * STAGE_BYTES;
}

DEVICE uint32_t full(uint32_t step)
{
	return shared_address(shared_memory()) + BARRIERS + step % PIPELINE_STAGES * 16;
}

DEVICE uint32_t empty(uint32_t step)
{
	return full(step) + 8;
}

DEVICE void produce(const PipelineArgs &args, uint32_t thread)
{
	for (uint32_t step = 0; step < PIPELINE_STEPS; step++) {
		if (!FLAWED(NO_EMPTY_WAIT))
			mbarrier_wait(empty(step), (step / PIPELINE_STAGES + !FLAWED(WRONG_PARITY)) % 2);
		if (thread == 0) {
			mbarrier_arrive_expecting(full(step), A_BYTES - 16 * FLAWED(TOO_FEW_BYTES_EXPECTED) +
								      16 * FLAWED(TOO_MANY_BYTES_EXPECTED));
			bulk_copy(stage_of(step), args.a + step * A_BYTES + 16 * FLAWED(BULK_PAST_END), A_BYTES,
				  full(step), l2_policy(true));
		}
		cp_async_16(stage_of(step) + A_BYTES + 16 * thread, args.b + step * B_BYTES + 16 * thread, 16);
		if (FLAWED(ARRIVAL_BEFORE_COPIES))
			mbarrier_arrive(full(step));
		else
			mbarrier_arrive_after_copies(full(step));
	}
}

DEVICE void release(const PipelineArgs &args, uint32_t step)
{
	__syncwarp();
	if (FLAWED(ONE_WARP_RELEASES) ? threadIdx.x == 0 : threadIdx.x % warpSize == 0)
		mbarrier_arrive(empty(step));
}

/* Reads what the bulk copy brought with an ordinary load, as a kernel reads its scales. */
DEVICE void read_stage(uint32_t step)
{
	(void)((const volatile uint32_t *)(shared_memory() + step % PIPELINE_STAGES * STAGE_BYTES))[threadIdx.x];
}

DEVICE void consume(const PipelineArgs &args)
{
	float sums[PIPELINE_TOKENS / 8][4] = {}, *results = (float *)(shared_memory() + RESULTS), last = 0;
	uint32_t zeros[4] = {};

	for (uint32_t step = 0; step < PIPELINE_STEPS; step++) {
		if (FLAWED(PROXY_FENCE_TOO_EARLY))
			fence_proxy_async();
		if (!FLAWED(NO_FULL_WAIT) || step == 0)
			mbarrier_wait(full(step), step / PIPELINE_STAGES % 2);
		read_stage(step);
		if (!FLAWED(NO_PROXY_FENCE) && !FLAWED(PROXY_FENCE_TOO_EARLY))
			fence_proxy_async();
		if (!FLAWED(NO_WGMMA_FENCE))
			wgmma_fence();
		for (uint32_t at = stage_of(step) + 128 * FLAWED(MATRIX_NOT_ALIGNED), k = 0; k < 4; k++, at += 32)
			wgmma_bf16(sums, SWIZZLED_DESCRIPTOR(at), SWIZZLED_DESCRIPTOR(at + A_BYTES), true);
		wgmma_bf16(sums, zeros, SWIZZLED_DESCRIPTOR(stage_of(step) + A_BYTES), true);
		if (!FLAWED(NO_WGMMA_COMMIT))
			wgmma_commit();
		if (FLAWED(READ_AFTER_PROXY_FENCE))
			read_stage(step);
		if (FLAWED(SUMS_WRITTEN_IN_FLIGHT))
			sums[1][2] = 0;
		if (FLAWED(OPERAND_WRITTEN_IN_FLIGHT))
			zeros[3] = 1;
		if (FLAWED(RELEASE_BEFORE_WGMMA_WAIT))
			release(args, step);
		last = sums[0][0];
		wgmma_wait<0>();
		if (!FLAWED(RELEASE_BEFORE_WGMMA_WAIT))
			release(args, step);
	}
	results[threadIdx.x + FLAWED(BARRIER_OVERWRITTEN)] = FLAWED(SUMS_READ_IN_FLIGHT) ? last : sums[0][0];
	if (!FLAWED(NO_NAMED_BARRIER))
		named_barrier(1, GROUP);
	args.sums[threadIdx.x] = results[threadIdx.x ^ warpSize];
}

extern "C" __global__ void flawed_pipeline(PipelineArgs args)
{
	if (threadIdx.x < PIPELINE_STAGES) {
		mbarrier_init(full(threadIdx.x), GROUP + 1);
		mbarrier_init(empty(threadIdx.x), FLAWED(ONE_WARP_RELEASES) ? 1 : GROUP / warpSize);
		if (!FLAWED(NO_FENCE_AFTER_INIT))
			fence_proxy_async();
	}
	if (!FLAWED(NO_BARRIER_AFTER_INIT))
		__syncthreads();
	if (threadIdx.x < GROUP)
		consume(args);
	else
		produce(args, threadIdx.x - GROUP);
}
