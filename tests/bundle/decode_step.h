/* A decode step is one token through 48 layers, captured in a graph. A kernel of the client's comes before each layer.
 * The model's one layer stands for all of them, and gets other inputs and so other experts each time. */
#pragma once

#include "kernels/cuda/layer.h"
#include "tests/bundle/trip.h"

enum step_kind {
	STEP_IN_ONE_PROCESS,
	STEP_STREAM_ORDERED,
	STEP_DIRECT,
	N_STEP_KINDS
};

struct decode_step {
	struct bench *b;
	struct way way;
	unsigned layers;
	CUgraphExec graph;

	struct cuda_scratch scratch; /* This is for one process, and the next two are for the other kinds. */
	struct moe_mailbox *mailbox;
	uint32_t ids[SLOTS];
};

/* Set the first three fields, and zero the rest. Close the step even after a failure. */
int decode_step_capture(struct decode_step *step, enum step_kind kind);
void decode_step_close(struct decode_step *step);

/* Replays the graph, and waits for it as an engine does. */
int decode_step_run(struct decode_step *step);

/* Gives a hash of the last layer's output. */
int decode_step_bits(struct decode_step *step, uint64_t *ret);
