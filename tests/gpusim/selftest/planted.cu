#include <ptx.cuh>

#include "tests/gpusim/selftest/planted.h"

#define PLANTED(fault) (args.plant == Plant::fault)

DEVICE uint32_t swizzled(int row, int chunk)
{
	return row * 128 + (chunk ^ (row & 7)) * 16;
}

DEVICE void load_stage(const GemmArgs &args, int step)
{
	const uint32_t stage = shared_address(shared_memory()) + step % STAGES * 2 * TILE_BYTES;

	for (int i = threadIdx.x; step < args.k / TILE && i < TILE * 8; i += GEMM_THREADS) {
		const int row = i / 8, chunk = i % 8, k = step * TILE + chunk * 8;
		const int m = blockIdx.y * TILE + row, n = blockIdx.x * TILE + row;
		const bool inside = m < args.m || PLANTED(UNUSED_READ_PAST_END);
		cp_async_16(stage + swizzled(row, chunk), args.a + (inside ? m * args.k + k : 0), inside ? 16 : 0);
		cp_async_16(stage + TILE_BYTES + swizzled(row, chunk),
			    args.b + n * args.k + k + PLANTED(MISALIGNED_COPY), 16);
	}
	if (!PLANTED(NO_COMMIT))
		cp_async_commit();
}

DEVICE void multiply_stage(const GemmArgs &args, int step, int m0, int n0, float (&sum)[2][4][4])
{
	const uint32_t stage = shared_address(shared_memory()) + step % STAGES * 2 * TILE_BYTES;
	const int lane = threadIdx.x % 32, swap = PLANTED(SWAPPED_FRAGMENTS);

	for (int chunk = 0; chunk < 8; chunk += 2) {
		uint32_t a[2][4], b[2][4];
		for (int i = 0; i < 2; i++) {
			ldmatrix_x4(a[i], stage + swizzled(m0 + i * 16 + lane % 16, chunk + lane / 16) +
						  8 * PLANTED(MISALIGNED_LDMATRIX));
			ldmatrix_x4(b[i],
				    stage + TILE_BYTES +
					    swizzled(n0 + i * 16 + lane % 8 + lane / 16 * 8, chunk + lane / 8 % 2));
		}
		for (int i = 0; i < 2; i++)
			for (int j = 0; j < 4; j++)
				mma_bf16(sum[i][j], a[i], b[j / 2][j % 2 * 2 + swap], b[j / 2][j % 2 * 2 + !swap]);
	}
}

DEVICE void store_tile(const GemmArgs &args, const float *tile)
{
	for (int i = threadIdx.x; i < TILE * TILE / 4; i += GEMM_THREADS) {
		const int m = blockIdx.y * TILE + i / 16, n = blockIdx.x * TILE + i % 16 * 4;
		if (m < args.m + PLANTED(WRITE_PAST_END))
			*reinterpret_cast<float4 *>(args.c + m * args.n + n) =
				*reinterpret_cast<const float4 *>(tile + i * 4 + PLANTED(MISALIGNED_VECTOR));
	}
}

extern "C" __global__ void __launch_bounds__(GEMM_THREADS) planted_gemm(GemmArgs args)
{
	const int lane = threadIdx.x % 32, m0 = threadIdx.x / 64 * 32, n0 = threadIdx.x / 32 % 2 * 32;
	float sum[2][4][4] = {};

	for (int step = 0; step < STAGES - 1; step++)
		load_stage(args, step);
	for (int step = 0; step < args.k / TILE; step++) {
		if (PLANTED(WAIT_OFF_BY_ONE))
			cp_async_wait<STAGES - 1>();
		else if (!PLANTED(NO_COPY_WAIT))
			cp_async_wait<STAGES - 2>();
		if (!PLANTED(NO_LOOP_BARRIER))
			__syncthreads();
		load_stage(args, step + STAGES - 1);
		multiply_stage(args, step, m0, n0, sum);
	}

	if (!PLANTED(NO_BARRIER_BEFORE_REUSE))
		__syncthreads();
	auto *tile = reinterpret_cast<float *>(shared_memory());
	for (int i = 0; i < 2; i++)
		for (int j = 0; j < 4; j++)
			for (int r = 0; r < 4; r++)
				tile[(m0 + i * 16 + lane / 4 + r / 2 * 8) * TILE + n0 + j * 8 + lane % 4 * 2 + r % 2] =
					sum[i][j][r];
	const bool astray = PLANTED(DIVERGENT_BARRIER) && m0;
	if (astray)
		__syncthreads();
	if (!astray && !PLANTED(NO_EPILOGUE_BARRIER))
		__syncthreads();
	store_tile(args, tile + PLANTED(UNWRITTEN_SHARED) * 2 * TILE * TILE);
}

DEVICE int warp_sum(const CountArgs &args, int value)
{
	if (PLANTED(DIVERGENT_SHUFFLE) && threadIdx.x % 2)
		value = __shfl_sync(~0U, value, 0);
	for (int distance = 16; distance; distance /= 2)
		value += __shfl_xor_sync(PLANTED(PARTIAL_MASK) ? 0xffff : ~0U, value, distance);
	return value;
}

extern "C" __global__ void planted_count(CountArgs args)
{
	auto *bins = reinterpret_cast<int *>(shared_memory());
	auto *keys = reinterpret_cast<uint16_t *>(bins + BINS);

	if (PLANTED(LANE_LEAVES_EARLY) && threadIdx.x == 40)
		return;
	if (threadIdx.x == 0)
		memset(bins, 0, PLANTED(CLEARING_PAST_END) ? COUNT_SHARED_BYTES + blockDim.x : BINS * sizeof *bins);
	if (!PLANTED(NO_BARRIER_AFTER_CLEARING))
		__syncthreads();

	/* Neighbours own the halves of one word, and then trade them. */
	if (PLANTED(NEIGHBOURING_HALVES))
		reinterpret_cast<uint32_t *>(keys)[threadIdx.x / 2] = 0;
	keys[threadIdx.x] = args.keys[blockIdx.x * COUNT_THREADS + threadIdx.x];
	if (!PLANTED(NO_SYNCWARP))
		__syncwarp();
	const int key = keys[threadIdx.x ^ 1] % BINS;

	if (PLANTED(PLAIN_SHARED_INCREMENT))
		bins[key]++;
	else
		atomicAdd(&bins[key], 1);
	const int sum = warp_sum(args, key);
	if (PLANTED(BLOCK_ORDER_ASSUMED) && blockIdx.x == 0 && threadIdx.x == 0)
		atomicExch(args.sum, 0);
	if (!PLANTED(NO_BARRIER_AFTER_ATOMICS))
		__syncthreads();
	if (threadIdx.x % 32 == 0)
		atomicAdd(args.sum, sum);
	if (threadIdx.x >= BINS)
		return;
	const int count = bins[threadIdx.x];
	__syncthreads(); /* without the threads that have returned */
	atomicAdd(&args.counts[threadIdx.x], count);
}

extern "C" __global__ void lane_results(LaneArgs args)
{
	const int self = threadIdx.x, block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
	LaneResults &out = args.results[block * blockDim.x + self];

	out.indexed = __shfl_sync(~0U, self, 37);
	out.up = __shfl_up_sync(~0U, self, 3);
	out.down = __shfl_down_sync(~0U, self, 3);
	out.butterfly = __shfl_xor_sync(~0U, self, 9, 8);
	out.narrow_up = __shfl_up_sync(~0U, self, 3, 8);
	out.narrow_indexed = __shfl_sync(~0U, self, 2, 8);
	out.ballot = __ballot_sync(~0U, self % 4);
	out.match = __match_any_sync(~0U, self / 8);
	out.wide = __shfl_xor_sync(~0U, self + 0.1, 1);
	out.ticket = atomicAdd(args.tickets, 1);
}

static __attribute__((noinline, used)) int64_t add_terms(Terms terms)
{
	int64_t sum = 0;

	for (int64_t value : terms.values)
		sum += value;
	return sum;
}

/* The compiler copies the argument with loads that it does not instrument. */
extern "C" __global__ void pass_by_value(TermsArgs args)
{
	*args.sum = add_terms(*args.terms);
}
