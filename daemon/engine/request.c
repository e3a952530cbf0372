#include "daemon/engine/request.h"

#include <stdlib.h>

#include "daemon/engine/executor.h"
#include "daemon/engine/request_metrics.h"

const struct error request_overdue = { -ETIME, "the deadline passed before all of the rows had started",
				       REASON_DEADLINE };

void request_free(struct request *request, struct catalog *catalog)
{
	for (size_t i = 0; i < request->n_ranges; i++)
		catalog_put_adapter(catalog, request->ranges[i].adapter);
	catalog_put_model(catalog, request->model);
	for (size_t i = 0; i < N_TENSORS; i++)
		resource_put(request->buffers[i]);
	resource_put(request->event);
	free(request->ranges);
	free(request->result.routing);
	free(request);
}

void request_finish(struct request *request, const struct error *failure)
{
	const uint64_t now = now_ns();

	timeout_clear(&request->deadline);
	timeout_clear(&request->event_poll);
	if (request->state == REQUEST_AWAITING_EVENT)
		request->requester->event_waits--;
	else if (request->state == REQUEST_QUEUED)
		sched_remove(&request->dispatcher->sched, &request->job, now);
	TAILQ_REMOVE(&request->requester->requests, request, link);
	request->result.queue_ns = now - request->arrived_ns - request->result.compute_ns;
	count_request_end(request, failure ? failure->code : 0, now);

	struct catalog *catalog =
		request->requester->executor->catalog; /* the requester may be gone after the next line */
	request->sink.finish(&request->sink, &request->result, failure);
	request_free(request, catalog);
}

void request_fail(struct request *request, const struct error *failure)
{
	if (request->failure.code == 0)
		request->failure = *failure;
	request_abort(request, &request->failure);
}

void request_abort(struct request *request, const struct error *reason)
{
	if (request->state != REQUEST_RUNNING) {
		request_finish(request, reason);
	} else if (!request->abort) {
		request->abort = reason;
		sched_withdraw(&request->dispatcher->sched, &request->job, now_ns());
	}
}

void requests_cancel(struct requester *requester, uint64_t id, const struct error *reason)
{
	for (struct request *request = TAILQ_FIRST(&requester->requests), *next; request; request = next) {
		next = TAILQ_NEXT(request, link);
		if (!id || request->sink.id == id)
			request_abort(request, reason);
	}
}
