#include "daemon/telemetry/routing.h"

#include <math.h>
#include <stdlib.h>

#define BALANCED_BELOW 0.1
#define SEVERE_ABOVE 0.3
#define BYTES_PER_EXPERT (2 * sizeof(uint64_t) + sizeof(double))

struct routing_tally *routing_tally_new(uint32_t n_experts)
{
	struct routing_tally *tally = calloc(1, sizeof *tally + n_experts * BYTES_PER_EXPERT);

	if (!tally)
		return NULL;
	tally->n_experts = n_experts;
	tally->counts = (uint64_t *)(tally + 1);
	tally->scored_counts = tally->counts + n_experts;
	tally->probability = (double *)(tally->scored_counts + n_experts);
	return tally;
}

void routing_tally_clear(struct routing_tally *tally)
{
	tally->rows = tally->scored_rows = 0;
	tally->squared_logsumexp = 0;
	memset(tally->counts, 0, tally->n_experts * BYTES_PER_EXPERT);
}

void routing_tally_add(struct routing_tally *sum, const struct routing_tally *part)
{
	sum->rows += part->rows;
	sum->scored_rows += part->scored_rows;
	sum->squared_logsumexp += part->squared_logsumexp;
	for (uint32_t e = 0; e < sum->n_experts; e++) {
		sum->counts[e] += part->counts[e];
		sum->scored_counts[e] += part->scored_counts[e];
		sum->probability[e] += part->probability[e];
	}
}

void routing_count_ids(uint64_t *counts, const int32_t *ids, size_t n)
{
	for (size_t slot = 0; slot < n; slot++)
		if (ids[slot] != EXPERT_NONE)
			counts[ids[slot]]++;
}

void routing_tally_load(struct routing_tally *tally, const struct segment *segment)
{
	routing_count_ids(tally->counts, segment->used_ids, (size_t)segment->rows * segment->top_k);
	tally->rows += segment->rows;
}

void routing_tally_health(struct routing_tally *tally, const struct segment *segment)
{
	const struct router_health *health = &segment->health;

	if (health->rows == 0)
		return;
	for (uint32_t row = 0; row < segment->rows; row++)
		if (health_is_of_row(health, row))
			routing_count_ids(tally->scored_counts, segment->used_ids + (size_t)row * segment->top_k,
					  segment->top_k);
	for (uint32_t e = 0; e < tally->n_experts; e++)
		tally->probability[e] += health->probability[e];
	tally->squared_logsumexp += health->squared_logsumexp;
	tally->scored_rows += health->rows;
}

static double imbalance(const uint64_t *counts, uint32_t n)
{
	double mean = 0, variance = 0;

	for (uint32_t e = 0; e < n; e++)
		mean += (double)counts[e];
	mean /= n;
	for (uint32_t e = 0; e < n; e++)
		variance += ((double)counts[e] - mean) * ((double)counts[e] - mean);
	return mean > 0 ? sqrt(variance / n) / mean : 0;
}

/* A row takes an expert with probability p = k / E, so a count has mean rows * p and variance rows * p * (1 - p). */
static double chance_imbalance(const struct routing_tally *tally)
{
	double slots = 0;

	for (uint32_t e = 0; e < tally->n_experts; e++)
		slots += (double)tally->counts[e];
	return slots > 0 ? sqrt(fmax(tally->n_experts - slots / (double)tally->rows, 0) / slots) : 0;
}

struct routing_report routing_report(const struct routing_tally *tally, double alpha)
{
	struct routing_report report = {
		.imbalance = imbalance(tally->counts, tally->n_experts),
		.chance_imbalance = chance_imbalance(tally),
		.load_balance_loss = NAN,
		.z_loss = NAN,
	};
	double overlap = 0;

	for (uint32_t e = 0; e < tally->n_experts; e++) {
		if (tally->counts[e] > tally->counts[report.most_loaded])
			report.most_loaded = e;
		if (tally->counts[e] < tally->counts[report.least_loaded])
			report.least_loaded = e;
		overlap += (double)tally->scored_counts[e] * tally->probability[e];
	}
	report.level = report.imbalance < BALANCED_BELOW  ? "balanced"
		       : report.imbalance <= SEVERE_ABOVE ? "moderate"
							  : "severe";
	if (tally->scored_rows) {
		double scored = (double)tally->scored_rows;

		report.load_balance_loss = alpha * tally->n_experts * overlap / scored / scored;
		report.z_loss = tally->squared_logsumexp / scored;
	}
	return report;
}
