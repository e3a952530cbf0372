/* From the clients' rows to sorted slots, in four steps. A small batch takes them in one launch, and any other in four.
 */
#include "kernels/cuda/prepare.cuh"
#include "kernels/cuda/router.cuh"
#include "kernels/cuda/sort.cuh"
#include "kernels/cuda/top_k.cuh"

extern "C" __global__ void __launch_bounds__(ROW_THREADS) moe_prepare(const __grid_constant__ route_params p)
{
	await_turn();
	prepare_rows(p.batch, p.prepare, blockIdx.x);
}

extern "C" __global__ void __launch_bounds__(ROUTE_THREADS, 1) moe_router(const router_step p)
{
	prefetch_router<ROUTER_TILE_COLUMNS>(p, blockIdx.x);
	await_turn();
	compute_logits<ROUTER_TILE_ROWS, ROUTER_TILE_COLUMNS>(p, blockIdx.x,
							      [&](uint32_t row) { return from_row(p.x, row); });
}

extern "C" __global__ void __launch_bounds__(WARP_LANES) moe_top_k(const __grid_constant__ route_params p)
{
	await_turn();
	choose_experts(p.batch, p.top_k, blockIdx.x, (uint32_t *)shared_memory());
}

extern "C" __global__ void __launch_bounds__(ROUTE_THREADS) moe_sort(const __grid_constant__ route_params p)
{
	await_turn();
	sort_slots(p.batch, p.sort, blockIdx.x, gridDim.x);
}

DEVICE view client_row(const device_batch &batch, uint32_t row)
{
	const device_segment &segment = segment_of(batch, row);

	return from_row(segment.x, row - segment.first_row);
}

DEVICE void choose_and_sort(const route_params &p)
{
	uint8_t *keys = shared_memory() + warp_id() * TOP_K_SHARED_BYTES(p.batch.experts, p.top_k.rule.n_groups);

	for (uint32_t row = warp_id(); row < p.top_k.rows; row += ROUTE_WARPS)
		choose_experts(p.batch, p.top_k, row, (uint32_t *)keys);
	__syncthreads();
	if (p.sort.n_slots)
		sort_slots(p.batch, p.sort, 0, 1);
}

/* The first blocks compute logits straight from the clients' rows, while the others prepare those. Whichever finishes
 * last goes on with the rest, so no block waits for another. */
extern "C" __global__ void __launch_bounds__(ROUTE_THREADS, 1) moe_route(const __grid_constant__ route_params p)
{
	const uint32_t tiles = pieces(p.router.rows, ROUTE_TILE_ROWS) * pieces(p.router.columns, ROUTE_TILE_COLUMNS);

	if (blockIdx.x < tiles)
		prefetch_router<ROUTE_TILE_COLUMNS>(p.router, blockIdx.x);
	await_turn();
	if (blockIdx.x < tiles)
		compute_logits<ROUTE_TILE_ROWS, ROUTE_TILE_COLUMNS>(
			p.router, blockIdx.x, [&](uint32_t row) { return client_row(p.batch, row); });
	else
		prepare_rows(p.batch, p.prepare, (blockIdx.x - tiles) * (ROUTE_THREADS / ROW_THREADS));
	if (!arrives_last(p.arrivals, gridDim.x, threadIdx.x == 0, (uint32_t *)shared_memory(),
			  [] { __syncthreads(); }))
		return;
	if (threadIdx.x == 0)
		*p.arrivals = 0;
	__syncthreads();
	choose_and_sort(p);
}
