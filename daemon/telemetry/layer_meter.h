/* Records a layer's routing, since the start and recently, and works out how much work each of its batches was. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "daemon/telemetry/meter.h"
#include "daemon/telemetry/routing.h"

struct layer_meter {
	struct layer_footprint footprint;
	uint32_t experts_with_weights;
	struct window window;
	struct routing_tally *slices[WINDOW_SLICES], *older;
	struct routing_tally *reading;
};

/* Returns false if memory is short. Call layer_meter_destroy() whatever the result. */
bool layer_meter_init(struct layer_meter *meter, struct layer_footprint footprint, struct layer_sizes sizes,
		      uint64_t window_ns);
void layer_meter_destroy(struct layer_meter *meter);

/* Records the routing of a segment that has run and has no bad id. */
void layer_meter_add(struct layer_meter *meter, const struct segment *segment, uint64_t now);

/* Returns the routing of a period. The tally is valid until the next call for this meter. */
const struct routing_tally *layer_meter_read(const struct layer_meter *meter, enum period period, uint64_t now);

/* Divides a batch that has run among its segments: each gets its own FLOP, and its rows' part of the time and of the
 * weights that were read. */
void layer_meter_divide(const struct layer_meter *meter, const struct segment *segments, size_t n, uint64_t busy_ns,
			struct work *ret_shares);
