/* One rank's share of the layers, in a local back end. Rank 0 has one like any other. */
#pragma once

#include "kernels/shard/messages.h"
#include "kernels/shard/shard.h"
#include "kernels/stage.h"

struct share_layer {
	struct backend_layer *weights;
	struct cut cut;
	uint32_t hidden;
	void *notes;	     /* the finder's */
	struct stage *stage; /* for the inputs and sums of two waves; NULL on rank 0 */
};

struct share {
	struct backend *backend;
	uint32_t rank;
	struct stages stages;
};

/* Fills in the greeting, with the failure if there is one. */
int share_open(struct share *share, const struct rank_setup *setup, struct greeting *ret_greeting);
void share_close(struct share *share);

/* What an order refers to; all zero for one that needs nothing. */
struct subject {
	const struct layer_desc *layer;
	struct blob notes;
	const struct adapter_desc *adapter;
};

void share_obey(struct share *share, const struct order *order, const struct subject *subject, struct answer *answer);

/* The three addresses are the back end's own, and the first is that of the wave itself. */
void share_run(struct share *share, const struct wave *wave, uint64_t wave_address, uint64_t inputs, uint64_t sums,
	       struct outcome *outcome);

/* A stage holds the inputs and the sums of the two waves that may be under way. These are offsets into it. */
struct stage_layout {
	uint64_t inputs[2], sums[2];
	uint64_t room; /* The bytes of each of those four. */
	uint64_t size;
};

struct stage_layout stage_layout(uint64_t rows, uint32_t columns);

static inline struct stage_layout share_stage_layout(const struct share_layer *layer)
{
	return stage_layout(WAVE_ROWS, layer->hidden);
}
