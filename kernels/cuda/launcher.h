/* A launcher runs layers that another process has loaded, on a stream of the caller's. It never waits for a batch, and
 * all that it queues can be captured in a graph. It runs one batch at a time, and the caller keeps them in order.
 *
 * Every function needs the GPU's primary context to be current. This header needs none of CUDA's. */
#pragma once

#include "kernels/backend.h"

#define LAUNCHER_RECORD_SLOTS 16384U

struct cuda_launcher;

struct launcher_call {
	const struct backend_layer *layer;
	uint32_t batch_rows; /* This is what cuda_launcher_reserve() gave for the layer and the call's top_k. */
	struct segment whole;
	uint32_t tag;	/* This comes back in the call's records, and is not 0. */
	bool is_replay; /* The stream is capturing. */
};

/* Some rows that have run, with at most LAUNCHER_RECORD_SLOTS slots. */
struct launcher_record {
	uint32_t tag;
	bool ends_call, is_replay;
	uint64_t compute_ns;
	struct segment segment; /* This has no views. Its results are valid until the next record is taken. */
};

struct launcher_bad_id {
	uint32_t tag, row, slot;
	int32_t id;
};

/* `device` is a CUdevice. */
int cuda_launcher_open(int device, struct cuda_launcher **ret, struct error *err);

/* Nothing that it has queued may still run, or be replayed later. */
void cuda_launcher_close(struct cuda_launcher *launcher);

/* Readies all that calls of up to `rows` rows need, and gives the rows of their batches. The first time for a kind of
 * layer, it waits for the GPU and makes sure that a graph gives the bits of plain launches. */
int cuda_launcher_reserve(struct cuda_launcher *launcher, const struct backend_layer *layer, uint32_t rows,
			  uint32_t top_k, uint32_t *ret_batch_rows, struct error *err);

int cuda_launcher_run(struct cuda_launcher *launcher, const struct launcher_call *call, void *stream,
		      struct error *err);

/* Gives the oldest record, if there is one. Records are lost if some MiB of them have not been taken. */
bool cuda_launcher_take_record(struct cuda_launcher *launcher, struct launcher_record *ret);

/* Gives the first bad id since the last time, if there has been one. That is never lost. */
bool cuda_launcher_take_bad_id(struct cuda_launcher *launcher, struct launcher_bad_id *ret);
