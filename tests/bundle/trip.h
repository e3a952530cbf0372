/* A trip is what a client does for each layer: a kernel of its own writes x, and then the layer runs on it, in this
 * process or in the daemon. Functions explain a failure in the bench. */
#pragma once

#include <moe.h>

#include "kernels/backend.h"
#include "tests/bundle/probe_launch.h"
#include "tests/support/daemon.h"

/* Trips take turns over SLOTS inputs, so that the experts of the last trip are not all that is read. */
enum {
	SLOTS = 16,
	MAX_TOKENS = 512
};

/* What the client does on the GPU before each request. Idling needs no switch, and leaves the cost of the socket. */
enum prelude {
	IDLE,
	SYNCHRONISE,
	EVENT,
	N_PRELUDES
};

struct trip_options {
	bool quick; /* a few trips, which measure nothing */
	const char *tactic, *folder;
};

struct bench {
	struct error err;
	uint32_t layer_number, hidden, top_k;

	CUfunction probe;
	CUstream stream;
	CUdeviceptr inputs; /* [SLOTS][MAX_TOKENS][hidden], BF16 */
	CUdeviceptr own;    /* the baseline's tensors */
	uint16_t *expected, *got;

	struct backend *backend;
	struct context *context;
	struct backend_layer *layer;
	struct moe_client *client;
	struct moe_model *model;
	struct moe_event *event;
};

/* One way to make trips. Its memory holds SLOTS inputs and then the output. */
struct way {
	uint32_t tokens;
	enum prelude prelude;
	const char *name;
	CUdeviceptr memory;
	struct moe_buffer *buffer; /* NULL for the baseline */
	struct moe_request *requests[SLOTS];
};

static inline size_t tensor_bytes(const struct bench *b, uint32_t tokens)
{
	return (size_t)tokens * b->hidden * sizeof(uint16_t);
}

/* Takes the arguments [--quick] TACTIC MODEL_DIR, or prints the usage and returns false. */
bool trip_options_parse(int argc, char **argv, struct trip_options *ret);

int start_daemon(struct test_daemon *daemon, const struct trip_options *options, struct error *err);

/* *b starts zeroed. Reads the first layer's sizes and, for trips in this process, its weights. */
int bench_load(struct bench *b, const struct trip_options *options, bool weights);
int bench_make_inputs(struct bench *b);
int bench_connect(struct bench *b, const char *socket);
void bench_finish(struct bench *b);

/* These describe the layer on one of the inputs, for the daemon and for the back end in this process. */
struct moe_call way_call(const struct bench *b, const struct way *way, size_t slot);
struct segment way_segment(const struct bench *b, const struct way *way, size_t slot);

/* For a way with a buffer. Free them even after a failure. */
int way_make_requests(struct bench *b, struct way *way);
void way_free_requests(struct way *way);

int write_input(struct bench *b, const struct way *way, size_t slot);
int trip(struct bench *b, const struct way *way, size_t slot, uint64_t *ret_layer_ns);
