#include <ptx_sm90.cuh>

#include "tests/gpusim/selftest/fragments.h"

extern "C" __global__ void one_mma(MmaArgs args)
{
	MmaLane lane = args.lanes[blockIdx.x * warpSize + threadIdx.x];

	if (args.f16)
		mma_f16(lane.d, lane.a, lane.b[0], lane.b[1]);
	else
		mma_bf16(lane.d, lane.a, lane.b[0], lane.b[1]);
	args.lanes[blockIdx.x * warpSize + threadIdx.x] = lane;
}

extern "C" __global__ void one_ldmatrix(LdmatrixArgs args)
{
	LdmatrixLane lane = args.lanes[threadIdx.x];
	uint8_t *row = shared_memory() + threadIdx.x * 5 % warpSize * sizeof lane.row; /* rows need not be in order */

	memcpy(row, lane.row, sizeof lane.row);
	__syncwarp();
	ldmatrix_x4(lane.loaded, shared_address(row));
	args.lanes[threadIdx.x] = lane;
}

extern "C" __global__ void one_wgmma(WgmmaArgs args)
{
	WgmmaLane lane = args.lanes[threadIdx.x];

	if (threadIdx.x == 0) {
		fence_proxy_async(); /* so that the write is checked */
		memcpy(shared_memory(), args.shared, WGMMA_SHARED_BYTES);
		fence_proxy_async();
	}
	__syncthreads();
	wgmma_fence();
	if (args.e4m3)
		wgmma_e4m3(lane.d, lane.a, args.b, true);
	else if (args.a && args.f16)
		wgmma_f16(lane.d, args.a, args.b, true);
	else if (args.a)
		wgmma_bf16(lane.d, args.a, args.b, true);
	else if (args.f16)
		wgmma_f16(lane.d, lane.a, args.b, true);
	else
		wgmma_bf16(lane.d, lane.a, args.b, true);
	wgmma_commit();
	wgmma_wait<0>();
	args.lanes[threadIdx.x] = lane;
}
