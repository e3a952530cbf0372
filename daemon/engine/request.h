/* A request is a call that has been submitted and has not had its final answer yet. It first waits for its CUDA event,
 * if it names one, and then belongs to the dispatcher of its layer's device. */
#pragma once

#include "daemon/buffers/resource.h"
#include "daemon/engine/call.h"
#include "daemon/loop/timeout.h"
#include "daemon/sched/path_choice.h"
#include "daemon/telemetry/expert_counts.h"

/* A requester is one client, as the engines know it. It must last until the last of its requests has finished. */
struct requester {
	struct executor *executor;
	const struct resource_table *resources; /* the buffers and events that its calls can name */
	struct adapter_owner adapter_owner;	/* The source of its requests sets this, if it can upload. */

	TAILQ_HEAD(, request) requests;
	unsigned event_waits; /* Number of its requests that wait for their CUDA event. */
	struct meter meter;
	struct expert_counts expert_counts;
	struct sched_client sched[MAX_DEVICES]; /* The client's state in each device's scheduler. */
	struct sched_pauses pauses;
	struct path_client path;
};

struct adapter_range {
	struct adapter *adapter;
	const struct backend_adapter *part; /* the adapter's weights for the request's layer */
	uint32_t first_row, rows;
};

struct request {
	struct requester *requester;
	TAILQ_ENTRY(request) link;
	struct request_sink sink;

	/* request_resolve() sets these. The request holds a reference to its model, adapters, buffers and event. */
	struct model *model; /* The model; NULL if the request is refused because its model is not served. */
	struct layer *layer;
	struct segment whole; /* One segment that covers all of the request's rows. */
	struct client_resource *buffers[N_TENSORS];
	struct client_resource *event;
	struct adapter_range *ranges; /* The rows that use an adapter, in ascending ranges that do not overlap. */
	size_t n_ranges;
	enum priority priority;
	uint64_t deadline_ns;

	enum {
		REQUEST_NEW,
		REQUEST_AWAITING_EVENT,
		REQUEST_QUEUED,
		REQUEST_RUNNING, /* some of its rows are in an engine's batch, so it cannot end yet */
	} state;
	struct dispatcher *dispatcher;
	unsigned running_parts;	   /* Number of the batches that have some of its rows; on a GPU there may be two. */
	const struct error *abort; /* if this is set, the request fails with it unless those batches complete it */
	struct error failure;	   /* Why the first of two such batches has failed it; its code is 0 otherwise. */
	struct timeout deadline, event_poll;
	struct sched_job job;

	uint64_t arrived_ns;
	struct request_result result;
};

/* A request fails with this error when its deadline passes. */
extern const struct error request_overdue;

static inline struct request *request_of(const struct sched_part *part)
{
	return container_of(part->job, struct request, job);
}

/* Checks the call, and fills in the request from it. The request owns what this references or allocates, even after a
 * failure. */
int request_resolve(struct request *request, const struct layer_call *call, struct error *err);

/* Frees a request that was never admitted. */
void request_free(struct request *request, struct catalog *catalog);

/* Gives the sink the final answer and frees the request, which must not be running. A NULL failure means success. */
void request_finish(struct request *request, const struct error *failure);

/* Fails a request whose rows have failed. If more of them are running, call it again after those; the first error
 * stays.
 */
void request_fail(struct request *request, const struct error *failure);

/* Fails a request at once, or after the batch that it is running in. The reason must last until then. */
void request_abort(struct request *request, const struct error *reason);

/* Aborts the requests whose sink has that id. An id of 0 selects all of the requester's. */
void requests_cancel(struct requester *requester, uint64_t id, const struct error *reason);
