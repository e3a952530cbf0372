/* A batch is the rows that go through one layer together. A row's output bits depend only on that row, its adapter and
 * the layer, and never on the rest of the batch. */
#pragma once

#include "kernels/op.h"

#define BATCH_MAX_SEGMENTS 256

/* A view is rows in a client's memory. The caller has checked its bounds, and it is aligned only for one element. The
 * client can rewrite the memory at any moment, so a back end reads whatever steers its addressing exactly once. */
struct view {
	enum dtype dtype; /* Element type; DTYPE_NONE if the tensor is absent. */
	uint64_t address; /* Address of the first row, as the device sees it. */
	uint64_t stride;  /* Bytes from the start of one row to the start of the next. */
	float scale;	  /* An F8_E4M3 value is its code times this. Only x and y may have that dtype; y saturates. */
};

/* A row whose token id is outside the layer's vocabulary gets this in each slot of used_ids. */
#define EXPERT_BAD_TOKEN (-2)

/* These sums cover the rows whose logits have a finite logsumexp, and whose scores add up to more than 0. */
struct router_health {
	uint32_t rows;
	const uint32_t *scored; /* A bit for each row that the sums cover; see health_is_of_row(). */
	double squared_logsumexp;

	/* For each expert, the sum of its scores, after each row's scores were normalised to add up to 1. A sparse
	 * mixer's scores are its softmax. The sums are undefined if `rows` is 0. */
	const float *probability;
};

static inline bool health_is_of_row(const struct router_health *health, uint32_t row)
{
	return health->rows && health->scored[row / 32] >> row % 32 & 1;
}

struct backend_adapter;
struct backend_layer;

/* A segment is consecutive rows of one request. op_table says which views its operation reads and writes. */
struct segment {
	enum op op;
	bool want_logits;
	uint32_t rows;			/* Number of rows, at least 1. */
	uint32_t top_k;			/* Slots in each row. A slot is one choice of an expert. */
	struct view x, y, ids, weights; /* y may be x. */
	struct view token_ids;
	struct view given_logits; /* A caller's own logits count only for `health`. */
	/* Each row's adapter, or NULL for a row without one. The array itself may be NULL if no row has one. */
	const struct backend_adapter *const *adapters;

	/* The back end sets the rest. The pointers are to host memory that is valid until the context's next batch. */
	uint32_t first_row, first_slot; /* The segment's place in the batch, which the back end may have reordered. */

	/* The [rows][top_k] expert ids that were used. A caller's ids are saturated to 32 bits and otherwise as given.
	 * A slot whose id is outside the layer has added nothing, whatever its weight. */
	const int32_t *used_ids;
	const float *logits; /* The router's [rows][experts] logits; NULL unless they were wanted and the router ran. */
	struct router_health health;
};

static inline struct view *segment_view(struct segment *segment, int tensor)
{
	return (struct view *[N_TENSORS]){ &segment->x,	      &segment->y,	   &segment->ids,
					   &segment->weights, &segment->token_ids, &segment->given_logits }[tensor];
}

static inline void segment_take_results(struct segment *segment, const struct segment *copy)
{
	segment->used_ids = copy->used_ids;
	segment->logits = copy->logits;
	segment->health = copy->health;
}

/* What a caller needs to run a batch's routed experts itself. Rows and slots are numbered as the segments say. */
struct routed_rows {
	const float *weights; /* Routing weights in host memory; slot i has weights[i * weight_step]. */
	size_t weight_step;
	struct view inputs; /* The experts' inputs, as F32 rows. */
	struct view sums;   /* Zeroed F32 rows that receive the weighted sums of the experts' outputs. */
};

struct batch {
	const struct backend_layer *layer;
	struct segment *segments;
	size_t n_segments;
	/* Set by STAGE_EXPERTS for the caller, if the layer does not hold its routed experts. */
	struct routed_rows routed;
};

/* A batch goes through these stages in order. They are flags, so that several can be queued at once. */
enum batch_stage {
	STAGE_ROUTE = 1,   /* Copies the rows in, and routes them or reads the caller's routing. */
	STAGE_EXPERTS = 2, /* Runs the experts that the layer holds. */
	STAGE_FINISH = 4,  /* Adds up each row's slots in order in F32, and rounds once into y. */
	ALL_STAGES = 7,
};

/* A move gathers some of a batch's rows into a dense list, or adds such a list back to them. */
struct row_move {
	struct view spread; /* The batch's F32 rows. */
	struct view packed; /* The dense list, which must be F32 if it is added back. */
	uint64_t numbers;   /* Address of a uint32_t array that gives each packed row's number in `spread`. */
	uint32_t rows, columns;
	bool add; /* Whether to add the list back instead of gathering it. No number may repeat then. */
};

/* Scratch memory grows with the slots, and never with rows times experts. A caller who chooses a larger K than the
 * router's gets fewer rows in a batch, but always at least one. */
static inline uint64_t batch_max_slots(uint32_t max_rows, uint32_t top_k)
{
	const uint64_t slots = (uint64_t)max_rows * top_k;

	return slots > LAYER_MAX_TOP_K ? slots : LAYER_MAX_TOP_K;
}
