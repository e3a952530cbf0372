/* The two ends of a request, as its source sees them: the call that goes in, and the sink that its answers come out
 * of. Neither says how the source talks to the client. */
#pragma once

#include "daemon/telemetry/routing.h"
#include "kernels/segment.h"

#define CALL_MAX_ADAPTER_RANGES 512

struct call_adapter {
	uint64_t handle, first_row, rows;
};

/* A call holds what the client asked for, and none of it has been checked. */
struct layer_call {
	uint64_t model, layer; /* the model's handle, and the layer's number */
	int op;		       /* an enum op, if it is valid */
	uint64_t rows;
	uint64_t top_k; /* Experts for each row; 0 selects the layer's own number. */
	struct call_tensor tensors[N_TENSORS];
	const struct call_adapter *adapters; /* Nothing reads these if there are over CALL_MAX_ADAPTER_RANGES. */
	size_t n_adapters;
	uint64_t ready_event; /* the id of an event that fires when the inputs are complete, or 0 */
	int priority;	      /* an enum priority, if it is valid */
	uint64_t deadline_us; /* Time allowed from the call's arrival; 0 means no deadline. */
	bool report;	      /* Whether the result is to describe the routing. */
	double load_balance_alpha;
};

struct request_result {
	uint64_t queue_ns, compute_ns;	    /* Time spent outside batches, and in them. */
	uint32_t batches;		    /* Number of batches that ran some of the request's rows. */
	uint32_t batch_rows, batch_clients; /* The most rows and clients that any of those batches had. */
	struct routing_tally *routing;	    /* How the rows were routed; NULL unless the call asked for a report. */
	double load_balance_alpha;
};

/* All callbacks run on the event loop. */
struct request_sink {
	/* This runs once the call has passed its checks, and may still refuse it. If it does not, finish() is called
	 * exactly once, perhaps before executor_submit() returns. */
	int (*admit)(const struct request_sink *sink, struct error *err);
	void (*progress)(const struct request_sink *sink, uint32_t rows_done);

	/* `failure` is NULL if the request succeeded. The callback may free the requester. */
	void (*finish)(const struct request_sink *sink, const struct request_result *result,
		       const struct error *failure);

	void *context;
	uint64_t id; /* The id by which requests_cancel() finds the request. */
};
