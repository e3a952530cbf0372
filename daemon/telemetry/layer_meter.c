#include "daemon/telemetry/layer_meter.h"

#include <stdlib.h>

bool layer_meter_init(struct layer_meter *meter, struct layer_footprint footprint, struct layer_sizes sizes,
		      uint64_t window_ns)
{
	*meter = (struct layer_meter){
		.footprint = footprint,
		.experts_with_weights = experts_with_weights(&sizes),
		.window = window_of(window_ns),
		.older = routing_tally_new(sizes.experts),
		.reading = routing_tally_new(sizes.experts),
	};
	for (size_t i = 0; i < WINDOW_SLICES; i++) {
		meter->slices[i] = routing_tally_new(sizes.experts);
		if (!meter->slices[i])
			return false;
	}
	return meter->older && meter->reading;
}

void layer_meter_destroy(struct layer_meter *meter)
{
	for (size_t i = 0; i < WINDOW_SLICES; i++)
		free(meter->slices[i]);
	free(meter->older);
	free(meter->reading);
}

void layer_meter_add(struct layer_meter *meter, const struct segment *segment, uint64_t now)
{
	bool stale;
	struct routing_tally *slice = meter->slices[window_enter(&meter->window, now, &stale)];

	if (stale) {
		routing_tally_add(meter->older, slice);
		routing_tally_clear(slice);
	}
	if (op_table[segment->op].runs_experts) /* Rows that were only routed may come back for their experts. */
		routing_tally_load(slice, segment);
	routing_tally_health(slice, segment);
}

const struct routing_tally *layer_meter_read(const struct layer_meter *meter, enum period period, uint64_t now)
{
	routing_tally_clear(meter->reading);
	if (period == PERIOD_ALL)
		routing_tally_add(meter->reading, meter->older);
	for (size_t i = 0; i < WINDOW_SLICES; i++)
		if (period == PERIOD_ALL || window_covers(&meter->window, i, now))
			routing_tally_add(meter->reading, meter->slices[i]);
	return meter->reading;
}

struct live_experts {
	uint32_t count;
	bool marks[LAYER_MAX_EXPERTS];
};

/* Returns how many of the segment's slots ran one of the first `n_experts`. */
static uint64_t mark_experts(struct live_experts *live, const struct segment *segment, uint32_t n_experts)
{
	size_t slots = op_table[segment->op].runs_experts ? (size_t)segment->rows * segment->top_k : 0;
	uint64_t loads = 0;

	for (const int32_t *id = segment->used_ids; id < segment->used_ids + slots; id++) {
		if ((uint32_t)*id >= n_experts)
			continue;
		live->count += !live->marks[*id];
		live->marks[*id] = true;
		loads++;
	}
	return loads;
}

void layer_meter_divide(const struct layer_meter *meter, const struct segment *segments, size_t n, uint64_t busy_ns,
			struct work *ret_shares)
{
	const struct layer_footprint *parts = &meter->footprint;
	uint32_t n_experts = meter->experts_with_weights;
	uint64_t rows = 0, router_bytes = 0, dense_bytes = 0;
	struct live_experts live;

	live.count = 0;
	memset(live.marks, 0, n_experts * sizeof *live.marks);
	for (size_t i = 0; i < n; i++) {
		const struct segment *segment = &segments[i];
		struct footprint router = op_table[segment->op].routes ? parts->router : (struct footprint){ 0 };
		struct footprint dense = op_table[segment->op].is_whole ? parts->dense : (struct footprint){ 0 };
		double routed =
			(double)mark_experts(&live, segment, n_experts) * (double)parts->routed.weights / n_experts;

		ret_shares[i] = (struct work){ .tokens = segment->rows };
		ret_shares[i].flop = 2 * (routed + (double)(router.weights + dense.weights) * segment->rows);
		router_bytes = MAX(router_bytes, router.bytes);
		dense_bytes = MAX(dense_bytes, dense.bytes);
		rows += segment->rows;
	}

	double bytes = (double)parts->routed.bytes * live.count / n_experts + (double)(router_bytes + dense_bytes);
	for (struct work *share = ret_shares; share < ret_shares + n; share++) {
		share->bytes = bytes * (double)share->tokens / (double)rows;
		share->busy_ns = (double)busy_ns * (double)share->tokens / (double)rows;
	}
}
