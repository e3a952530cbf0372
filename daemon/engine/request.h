/* A submitted call, from its checks to its one final reply. It waits for its CUDA event if it names one, and then
 * belongs to the dispatcher. */
#pragma once

#include "daemon/buffers/resource.h"
#include "daemon/catalog/catalog.h"
#include "daemon/loop/timeout.h"
#include "daemon/net/connection.h"

struct adapter_range {
	struct adapter *adapter; /* a reference, like the request's model, buffers and event */
	const struct backend_adapter *part;
	uint32_t first_row, rows;
};

struct request {
	struct connection *connection;
	TAILQ_ENTRY(request) link;
	uint64_t id;

	struct model *model; /* NULL in a request that is refused for naming none */
	struct layer *layer;
	struct segment whole; /* all of its rows */
	struct client_resource *buffers[N_TENSORS];
	struct client_resource *event;
	struct adapter_range *ranges; /* ascending and apart */
	size_t n_ranges;
	enum priority priority;
	uint64_t deadline_ns;
	struct routing_tally *report; /* NULL unless asked for */
	double alpha;

	enum {
		REQUEST_NEW,
		REQUEST_AWAITING_EVENT,
		REQUEST_QUEUED,
		REQUEST_RUNNING, /* some of its rows are in the engine's batch, so it cannot end yet */
	} state;
	const struct error *abort; /* why it is to end after the batch that it is running in */
	struct timeout deadline, event_poll;
	struct sched_job job;

	uint64_t arrived_ns, compute_ns;
	uint32_t batches, batch_rows, batch_clients;
};

static inline struct request *request_of(const struct sched_part *part)
{
	return container_of(part->job, struct request, job);
}

static inline uint64_t request_queue_ns(const struct request *request, uint64_t now)
{
	return now - request->arrived_ns - request->compute_ns;
}

int request_submit(struct connection *connection, uint64_t id, const Moe__Submit *submit, struct error *err);

void request_report_progress(struct request *request, uint32_t rows_done);

/* Send the final reply and free the request, which is not running. */
void request_complete(struct request *request);
void request_fail(struct request *request, const struct error *failure);

/* These fail a request now, or after its batch if it is running. The reason must last until then. */
void request_abort(struct request *request, const struct error *reason);
void request_cancel(struct connection *connection, uint64_t id, const struct error *reason);
void requests_abort(struct connection *connection, const struct error *reason);

/* Why a request fails when its deadline passes. */
extern const struct error request_overdue;
