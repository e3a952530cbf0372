/* Sums struct router_health over one chunk of a segment's rows, into host memory. The host adds up the chunks.
 *
 * First a few lanes measure each row, and leave a Measure for each in shared memory. Then each thread takes an expert
 * and walks down the rows.
 */
#pragma once

#include "kernels/cuda/scores.cuh"

struct Measure {
	Softmax softmax;
	float logsumexp;
	float total; /* of the scores; 0 in a row that does not count */
};

static_assert(sizeof(Measure) * HEALTH_CHUNK_ROWS == HEALTH_SHARED_BYTES);

/* With so few, a block takes a chunk in two turns. */
constexpr int MEASURE_LANES = 8;

DEVICE Measure measure(enum router_score score, const void *logits, enum dtype dtype, uint32_t experts)
{
	const Scorer scorer = { score, softmax_of<MEASURE_LANES>(logits, dtype, experts) };
	const float logsumexp = scorer.softmax.max + logf(scorer.softmax.sum);
	float total = 0.0F;

	for (uint32_t e = lane_id() % MEASURE_LANES; e < experts; e += MEASURE_LANES)
		total += score_of(scorer, load_float(logits, dtype, e));
	total = warp_sum<MEASURE_LANES>(total);
	return { scorer.softmax, logsumexp, fabsf(logsumexp) < INFINITY && total > 0.0F ? total : 0.0F };
}

/* For one warp. The squares are doubles because F32 could overflow. */
DEVICE void sum_measures(const health_step &p, uint32_t chunk, const Measure *measures, uint32_t rows)
{
	static_assert(HEALTH_CHUNK_ROWS == WARP_LANES, "the chunks' ballots, end to end, are a segment's bits");
	const bool counts = lane_id() < rows && measures[lane_id()].total != 0.0F;
	const double logsumexp = counts ? measures[lane_id()].logsumexp : 0.0F;
	const double squares = warp_reduce(logsumexp * logsumexp, [](double a, double b) { return a + b; });
	const uint32_t scored = __ballot_sync(ALL_LANES, counts);

	if (lane_id() == 0) {
		p.scored[chunk] = scored;
		p.squared_logsumexp[chunk] = squares;
	}
}

/* For a block of ROW_THREADS. */
DEVICE void measure_chunk(const device_batch &batch, const health_step &p, uint32_t chunk)
{
	const device_segment *segments = segments_of(batch);
	const device_segment &segment =
		segments[find_range(batch.n_segments, chunk, [=](uint32_t i) { return segments[i].first_chunk; })];
	const view logits = segment.logits;
	const uint32_t first = (chunk - segment.first_chunk) * HEALTH_CHUNK_ROWS;
	const uint32_t rows = smaller(HEALTH_CHUNK_ROWS, segment.rows - first);
	Measure *measures = (Measure *)shared_memory();

	for (uint32_t done = warp_id() * (WARP_LANES / MEASURE_LANES); done < rows;
	     done += ROW_THREADS / MEASURE_LANES) {
		const uint32_t row = done + lane_id() / MEASURE_LANES;
		const Measure measured =
			measure(p.score, view_row(logits, first + smaller(row, rows - 1)), logits.dtype, batch.experts);

		if (lane_id() % MEASURE_LANES == 0 && row < rows)
			measures[row] = measured;
	}
	__syncthreads();

	for (uint32_t e = threadIdx.x; e < batch.experts; e += ROW_THREADS) {
		float sum = 0.0F;

		for (uint32_t row = 0; row < rows; row++) {
			const Measure m = measures[row];
			const float logit = load_float(view_row(logits, first + row), logits.dtype, e);

			if (m.total != 0.0F)
				sum += score_of({ p.score, m.softmax }, logit) / m.total;
		}
		p.probability[(uint64_t)chunk * batch.experts + e] = sum;
	}
	if (warp_id() == 0)
		sum_measures(p, chunk, measures, rows);
}
