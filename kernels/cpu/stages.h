/* What the stages of a batch share. arrays.c lays it out, and batch.c runs them; rows.c has those that work row by
 * row, experts.c those that multiply, and inputs.c what a row goes through before a matrix. A stage's member->context
 * is its thread's workspace. */
#pragma once

#include <pthread.h>

#include "kernels/cpu/adapter.h"
#include "kernels/cpu/route.h"

/* This is the multiply-adds that a processor does in the time that it reads one 16-bit weight. The machines in
 * docs/performance.md give 8 and 11. */
#define KNEE 8

/* Rows in one task of rows.c: two tiles of the router's GEMM. */
#define BLOCK_ROWS 12

struct row {
	struct segment *segment;
	const struct op_info *op;
	uint32_t index; /* within the segment */
	uint32_t first_slot;
	float *logits; /* NULL unless wanted */

	float *x;		      /* later the routed experts' sum, and then the output */
	float *routed_in, *shared_in; /* x, or else its norm or its projection, which the latent sum replaces */
	float *ruled_in;	      /* This is routed_in after the input rule, or NULL unless the layer rules_once. */
	float *shared_out;
	float shared_weight;
};

/* Up to GEMM_MAX_ROWS consecutive entries, which all go to one expert. An entry is one row's visit to one expert. */
struct job {
	const struct packed_experts *experts;
	uint32_t expert;
	uint32_t first, count;
};

/* The memory that each struct row points into. An array that the layer does not need is NULL. */
struct row_memory {
	float *x, *routed_in, *ruled_in, *shared_in, *shared_out, *logits;
};

struct cpu_batch {
	const struct family *family;
	const struct cpu_layer *layer;
	struct router rule; /* This is the layer's, with its arrays. */
	const struct segment *segments;
	uint32_t n_rows, n_slots, n_jobs;
	uint32_t block_rows;
	uint32_t job_pieces;  /* tasks per job, each a run of panels */
	uint32_t longest_run; /* So many of those tasks are at most half of one thread's share of the work. */
	bool has_adapters;
	bool alone;	 /* The batch is too small for the team to help. */
	unsigned stages; /* These are queued. */

	struct row *rows;
	struct row_memory arrays;

	/* These are the x and the routed_in of each row that goes through the layer's latent projections. */
	uint32_t n_projected;
	float **projected_x, **projected_latent;

	/* By slot. */
	int32_t *ids;
	float *weights;

	/* Each slot has a row here for its expert's output, and before that for its input if that is weighted. In a
	 * layer that does not hold its routed experts, each row of the batch has one instead, for their sum. */
	float *slot_rows;

	/* By entry, sorted by expert: the rows that go into, between and out of an expert's GEMMs. */
	float **inputs, **middles, **outputs;
	float **ruled_inputs;		     /* A routed entry has its row's ruled_in here. */
	const struct cpu_adapter **adapters; /* An entry without an adapter has NULL. */
	float *low_ranks;		     /* [entry][role][ADAPTER_MAX_RANK]: A times the input */
	float *routed_middles, *shared_middles;

	uint32_t *cursors; /* [experts] */
	struct job *jobs;

	/* [segment][experts]. The lock guards the sums and each segment's `health`. */
	pthread_mutex_t health_lock;
	double *probability_sums;
	float *probabilities;
	uint32_t *scored; /* the segments' bits, each from the start of a word */

	struct workspace *workspaces; /* [threads] */
};

/* A job's input after a matrix's input rule, kept because a thread's next task is often a piece of the same job. */
struct ruled_input {
	const struct packed *weights;
	float *const *source;
	float *data, **rows;
	bool is_usable; /* Rounding to BF16 that was not asked for is of no use if it changed a value. */
};

/* What each thread has to itself. */
struct workspace {
	struct cpu_batch *batch;
	struct route_scratch route;
	float *logits;		      /* [BLOCK_ROWS][experts] */
	float *normed;		      /* [BLOCK_ROWS][hidden]: the router's input */
	float *spare;		      /* two rows of any size */
	float *gates;		      /* a job's rows of any width */
	struct ruled_input inputs[2]; /* The second is for an up matrix whose rule differs from its gate's. */
};

/* Floats from one row to the next: an odd number of cache lines, so that a tile's rows fall in different cache sets. */
static inline size_t pitch(uint32_t length)
{
	const size_t line = CACHE_LINE / sizeof(float);

	return (DIV_ROUND_UP(length, line) | 1) * line;
}

static inline struct cpu_batch *batch_of(const struct member *member)
{
	return ((struct workspace *)member->context)->batch;
}

static inline float *slot_row(const struct cpu_batch *batch, uint32_t slot)
{
	return batch->slot_rows + slot * pitch(batch->layer->routed.hidden);
}

static inline bool slot_is_live(const struct cpu_batch *batch, const struct row *row, uint32_t slot)
{
	return batch->layer->routed.width && row->op->runs_experts &&
	       (uint32_t)batch->ids[slot] < batch->layer->routed.count;
}

static inline bool slot_is_identity(const struct cpu_batch *batch, uint32_t slot)
{
	return (uint32_t)batch->ids[slot] - batch->layer->routed.count < batch->layer->base.sizes.identity_experts;
}

/* Puts one row through a matrix's input rule. */
void input_apply_rule(const struct workspace *workspace, const struct packed *weights, float *out, const float *in);

/* Runs a GEMM whose rows have been through the matrix's input rule. */
void multiply_ruled(const struct family *family, struct gemm gemm);

/* Runs a GEMM on rows that have not, and keeps their ruled form for the next call. */
void multiply(struct workspace *workspace, struct gemm gemm);

/* A task of these is a block of rows. */
void prepare_block(const struct member *member, uint32_t block);
void weigh_block(const struct member *member, uint32_t block);
void sum_latent_block(const struct member *member, uint32_t block);
void finish_block(const struct member *member, uint32_t block);

/* This is a stage's only task. */
void sort_entries(const struct member *member, uint32_t task);

/* Each of these is one or more stages. */
void run_experts(struct member *member);
void project_latent(struct member *member, bool back);
