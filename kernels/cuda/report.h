/* Nobody waits for a batch that runs on a client's stream, and a graph may run it many times. So its last kernel
 * appends what the host would have read from scratch memory to a ring in host memory, and notes the first bad id beside
 * that. The kernel never waits for the reader: it overwrites what has not been read. */
#pragma once

#include "kernels/cuda/params.h"

#define REPORT_THREADS 256
#define REPORT_RING_WORDS (1U << 20) /* a power of two, so that positions may wrap */

/* A record describes one segment, and starts with this. The used ids follow. If it has chunks of health, then come each
 * chunk's scored rows, each chunk's squared logsumexp, and the probabilities summed over the chunks. */
struct report_header {
	uint32_t tag, op, rows, top_k, experts, chunks;
	uint32_t ends_call, is_replay;
	uint32_t compute_ns;
};

struct report_bad_id {
	uint32_t tag;
	uint32_t row, slot;
	int32_t id;
};

/* This is in host memory. */
struct report_page {
	uint32_t appended;	     /* Words since the start. */
	uint32_t failures;	     /* Number of batches that have had a bad id. */
	uint32_t checked;	     /* The host writes the value of `failures` here once it has reported them. */
	struct report_bad_id bad_id; /* The first that `checked` does not cover. */
	uint32_t ring[REPORT_RING_WORDS];
};

/* This is on the GPU, so that a sound batch reads nothing across the bus. It starts zeroed. */
struct report_state {
	uint64_t began_ns;
	uint32_t appended;
};

struct report_part {
	struct report_header header;
	uint32_t first_row; /* within the call */
	const int32_t *ids;
	const uint32_t *scored;
	const double *squared_logsumexp;
	const float *probability;
};

struct report_params {
	struct report_page *page;
	struct report_state *state;
	uint32_t rows, n_parts;
	struct report_part parts[PARAMETER_SEGMENTS];
};
