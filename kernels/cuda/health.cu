/* Sums struct router_health over one chunk of a segment's rows, into host memory. The host adds up the chunks.
 *
 * First each warp measures whole rows, and leaves a Measure for each in shared memory. Then each thread takes an expert
 * and walks down the rows.
 */
#include "kernels/cuda/scores.cuh"

struct Measure {
	Softmax softmax;
	float logsumexp;
	float total; /* of the scores; 0 in a row that does not count */
};

static_assert(sizeof(Measure) * HEALTH_CHUNK_ROWS == HEALTH_SHARED_BYTES);

DEVICE Measure measure(const health_params &p, const void *logits, enum dtype dtype)
{
	const Scorer scorer = { p.score, softmax_of(logits, dtype, p.batch.experts) };
	const float logsumexp = scorer.softmax.max + logf(scorer.softmax.sum);
	float total = 0.0F;

	for (uint32_t e = lane_id(); e < p.batch.experts; e += WARP_LANES)
		total += score_of(scorer, load_float(logits, dtype, e));
	total = warp_sum(total);
	return { scorer.softmax, logsumexp, fabsf(logsumexp) < INFINITY && total > 0.0F ? total : 0.0F };
}

/* For one warp. The squares are doubles because F32 could overflow. */
DEVICE void sum_measures(const health_params &p, const Measure *measures, uint32_t rows)
{
	static_assert(HEALTH_CHUNK_ROWS == WARP_LANES, "the chunks' ballots, end to end, are a segment's bits");
	const bool counts = lane_id() < rows && measures[lane_id()].total != 0.0F;
	const double logsumexp = counts ? measures[lane_id()].logsumexp : 0.0F;
	const double squares = warp_reduce(logsumexp * logsumexp, [](double a, double b) { return a + b; });
	const uint32_t scored = __ballot_sync(ALL_LANES, counts);

	if (lane_id() == 0) {
		p.scored[blockIdx.x] = scored;
		p.squared_logsumexp[blockIdx.x] = squares;
	}
}

extern "C" __global__ void __launch_bounds__(HEALTH_THREADS, 2) moe_health(const __grid_constant__ health_params p)
{
	await_turn();

	const device_segment *segments = segments_of(p.batch);
	const device_segment &segment = segments[find_range(p.batch.n_segments, blockIdx.x,
							    [=](uint32_t i) { return segments[i].first_chunk; })];
	const view logits = segment.logits;
	const uint32_t first = (blockIdx.x - segment.first_chunk) * HEALTH_CHUNK_ROWS;
	const uint32_t rows = smaller(HEALTH_CHUNK_ROWS, segment.rows - first);
	Measure *measures = (Measure *)shared_memory();

	for (uint32_t row = warp_id(); row < rows; row += HEALTH_THREADS / WARP_LANES) {
		const Measure measured = measure(p, view_row(logits, first + row), logits.dtype);

		if (lane_id() == 0)
			measures[row] = measured;
	}
	__syncthreads();

	for (uint32_t e = threadIdx.x; e < p.batch.experts; e += HEALTH_THREADS) {
		float sum = 0.0F;

		for (uint32_t row = 0; row < rows; row++) {
			const Measure m = measures[row];
			const float logit = load_float(view_row(logits, first + row), logits.dtype, e);

			if (m.total != 0.0F)
				sum += score_of({ p.score, m.softmax }, logit) / m.total;
		}
		p.probability[(uint64_t)blockIdx.x * p.batch.experts + e] = sum;
	}
	if (warp_id() == 0)
		sum_measures(p, measures, rows);
}
