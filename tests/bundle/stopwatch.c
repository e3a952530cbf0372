#include "tests/bundle/stopwatch.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "common/log.h"
#include "common/util.h"
#include "tests/bundle/ceilings.h"

#define BLOCK_READ_BYTES ((uint64_t)CEILING_THREADS * CEILING_LOADS * 16)
#define BALLAST_IN_L2S 8

extern const unsigned long long ceilings_fatbin[];

struct error error;

static const struct stopwatch *running;
static PFN_cuStreamSynchronize_v2000 synchronize;

void must(int result)
{
	if (result < 0) {
		log_error("%s", error.message);
		exit(EXIT_FAILURE);
	}
}

void stopwatch_open(struct stopwatch *watch, const struct gpu *gpu)
{
	*watch = (struct stopwatch){ gpu };
	const uint64_t ballast_bytes =
		ROUND_UP((uint64_t)gpu->properties.limits.l2_bytes * BALLAST_IN_L2S, 2 * BLOCK_READ_BYTES);
	must(CUDA_CALL(&error, EventCreate, &watch->start, CU_EVENT_DEFAULT));
	must(CUDA_CALL(&error, EventCreate, &watch->end, CU_EVENT_DEFAULT));
	must(CUDA_CALL(&error, ModuleLoadData, &watch->module, ceilings_fatbin));
	must(gpu_alloc_pinned(sizeof(uint32_t), &watch->gate, &error));
	must(gpu_alloc(ballast_bytes, &watch->ballast, &error));
	must(CUDA_CALL(&error, MemsetD8Async, watch->ballast.address, 0x5a, watch->ballast.size, gpu->streams.main));
}

void stopwatch_close(const struct stopwatch *watch)
{
	gpu_free(&watch->ballast);
	gpu_free(&watch->gate);
	cu.ModuleUnload(watch->module);
	cu.EventDestroy(watch->end);
	cu.EventDestroy(watch->start);
}

/* Stands in the driver's table while work is being queued. */
static CUresult release_and_synchronize(CUstream stream)
{
	CUresult result = cu.EventRecord(running->end, stream);

	atomic_store((atomic_uint *)running->gate.host, 1);
	cu.StreamSynchronize = synchronize;
	return result ? result : synchronize(stream);
}

double stopwatch_us(const struct stopwatch *watch, void (*work)(const void *context), const void *context)
{
	CUstream stream = watch->gpu->streams.main;
	float ms;

	atomic_store((atomic_uint *)watch->gate.host, 0);
	must(CUDA_CALL(&error, StreamWaitValue32, stream, watch->gate.address, 1, CU_STREAM_WAIT_VALUE_EQ));
	must(CUDA_CALL(&error, EventRecord, watch->start, stream));
	running = watch;
	synchronize = cu.StreamSynchronize;
	cu.StreamSynchronize = release_and_synchronize;
	work(context);
	must(CUDA_CALL(&error, EventElapsedTime, &ms, watch->start, watch->end));
	return ms * 1e3;
}

/* ---- Ceilings ---- */

struct burst {
	const struct stopwatch *watch;
	const char *kernel; /* NULL for a copy */
	uint32_t blocks, shared_bytes, rounds;
};

static void queue_burst(const struct burst *burst)
{
	const struct stopwatch *watch = burst->watch;
	struct ceiling_args args = { watch->ballast.address, burst->rounds };
	const uint64_t half = watch->ballast.size / 2;
	CUstream stream = watch->gpu->streams.main;
	CUfunction function;

	if (!burst->kernel) {
		must(CUDA_CALL(&error, MemcpyDtoDAsync, watch->ballast.address + half, watch->ballast.address, half,
			       stream));
		return;
	}
	must(CUDA_CALL(&error, ModuleGetFunction, &function, watch->module, burst->kernel));
	must(CUDA_CALL(&error, LaunchKernel, function, burst->blocks, 1, 1, CEILING_THREADS, 1, 1, burst->shared_bytes,
		       stream, (void *[]){ &args }, NULL));
}

static void run_burst(const void *context)
{
	const struct burst *burst = context;

	queue_burst(burst);
	must(gpu_drain(burst->watch->gpu, 0, &error));
}

static double least_us(const struct burst *burst, uint32_t runs)
{
	double least = INFINITY;

	run_burst(burst);
	while (runs--)
		least = fmin(least, stopwatch_us(burst->watch, run_burst, burst));
	return least;
}

static struct burst reading(const struct stopwatch *watch)
{
	return (struct burst){ watch, "ceiling_read", watch->ballast.size / BLOCK_READ_BYTES };
}

void stopwatch_cool(const struct stopwatch *watch)
{
	const struct burst read = reading(watch);

	queue_burst(&read);
}

struct ceilings stopwatch_ceilings(const struct stopwatch *watch, uint32_t rounds, uint32_t runs)
{
	const uint32_t multiprocessors = watch->gpu->properties.limits.multiprocessors;
	const struct burst read = reading(watch), mma = { watch, "ceiling_mma", 4 * multiprocessors, 0, rounds };
	const struct burst wgmma = { watch, "ceiling_wgmma", multiprocessors, CEILING_SHARED_BYTES, rounds };
	const double warp_steps = (double)rounds * CEILING_THREADS / WARP_LANES * 2 * FRAGMENT * FRAGMENT;

	return (struct ceilings){
		.copy = (double)watch->ballast.size / least_us(&(struct burst){ watch }, runs),
		.read = (double)watch->ballast.size / least_us(&read, runs),
		.mma = warp_steps * mma.blocks * CEILING_MMA_SUMS * 8 / least_us(&mma, runs),
		.wgmma = watch->gpu->hopper_module
				 ? warp_steps * wgmma.blocks * 4 * CEILING_WGMMA_TOKENS / least_us(&wgmma, runs)
				 : 0,
	};
}
