#include "daemon/engine/request.h"

#include <stdlib.h>

#include "common/util.h"
#include "daemon/engine/call.h"
#include "daemon/engine/event_wait.h"
#include "daemon/engine/request_metrics.h"
#include "daemon/server.h"

const struct error request_overdue = { -ETIME, "the deadline passed before all of the rows had started",
				       REASON_DEADLINE };

static void request_free(struct request *request)
{
	struct catalog *catalog = &request->connection->server->catalog;

	for (size_t i = 0; i < request->n_ranges; i++)
		catalog_put_adapter(catalog, request->ranges[i].adapter);
	catalog_put_model(catalog, request->model);
	for (size_t i = 0; i < N_TENSORS; i++)
		resource_put(request->buffers[i]);
	resource_put(request->event);
	free(request->ranges);
	free(request->report);
	free(request);
}

static int prepare(struct request *request, const Moe__Submit *submit, struct error *err)
{
	int r = call_resolve(request, submit, err);
	if (r == 0)
		r = quota_check(request->connection, QUOTA_REQUESTS, 1, err);
	if (r != 0 || !submit->report)
		return r;
	request->report = routing_tally_new(request->layer->experts);
	return request->report ? 0 : error_no_memory(err);
}

static void on_deadline(struct timeout *timeout)
{
	request_abort(container_of(timeout, struct request, deadline), &request_overdue);
}

int request_submit(struct connection *connection, uint64_t id, const Moe__Submit *submit, struct error *err)
{
	struct server *server = connection->server;

	struct request *request = malloc(sizeof *request);
	if (!request)
		return error_no_memory(err);
	*request = (struct request){
		.connection = connection, .id = id, .deadline = { on_deadline }, .arrived_ns = now_ns()
	};

	int r = prepare(request, submit, err);
	if (r < 0) {
		account_refusal(request, r);
		request_free(request);
		return r;
	}

	connection_get(connection);
	TAILQ_INSERT_TAIL(&connection->requests, request, link);
	quota_take(connection, QUOTA_REQUESTS, 1);
	connection_owe(connection);
	account_admission(request);
	timeout_set(&request->deadline, &server->dispatcher.deadlines, request->deadline_ns);
	if (request->whole.rows == 0)
		request_complete(request);
	else if (request->event)
		event_wait_begin(request);
	else
		dispatcher_add(&server->dispatcher, request);
	return 0;
}

static void end(struct request *request, int code, uint64_t now)
{
	struct connection *connection = request->connection;
	struct server *server = connection->server;

	timeout_clear(&request->deadline);
	if (request->state == REQUEST_AWAITING_EVENT)
		event_wait_end(request);
	else if (request->state == REQUEST_QUEUED)
		sched_remove(&server->dispatcher.sched, &request->job, now);
	TAILQ_REMOVE(&connection->requests, request, link);
	quota_give_back(connection, QUOTA_REQUESTS, 1);
	account_end(request, code, now);
	request_free(request);
	connection_settle(connection);
	connection_put(connection);
}

void request_report_progress(struct request *request, uint32_t rows_done)
{
	Moe__Progress progress = MOE__PROGRESS__INIT;

	/* Each report includes the earlier ones, so a client that is not reading loses nothing by missing some. */
	if (connection_is_congested(request->connection))
		return;
	progress.rows_done = rows_done;
	connection_reply(request->connection, REPLY(request->id, PROGRESS, progress, &progress));
}

static void describe_routing(Moe__RoutingReport *out, const struct routing_tally *tally, double alpha)
{
	struct routing_report report = routing_report(tally, alpha);

	moe__routing_report__init(out);
	out->n_expert_counts = tally->n_experts;
	out->expert_counts = tally->counts;
	out->most_loaded = report.most_loaded;
	out->least_loaded = report.least_loaded;
	out->imbalance = report.imbalance;
	out->imbalance_level = (char *)report.level;
	out->load_balance_loss = report.load_balance_loss;
	out->z_loss = report.z_loss;
	out->chance_imbalance = report.chance_imbalance;
}

void request_complete(struct request *request)
{
	Moe__Result result = MOE__RESULT__INIT;
	Moe__RoutingReport report;
	uint64_t now = now_ns();

	result.queue_ns = request_queue_ns(request, now);
	result.compute_ns = request->compute_ns;
	result.batches = request->batches;
	result.batch_rows = request->batch_rows;
	result.batch_clients = request->batch_clients;
	if (request->report)
		describe_routing(result.report = &report, request->report, request->alpha);
	connection_reply(request->connection, REPLY(request->id, RESULT, result, &result));
	end(request, 0, now);
}

void request_fail(struct request *request, const struct error *failure)
{
	connection_refuse(request->connection, request->id, failure);
	end(request, failure->code, now_ns());
}

void request_abort(struct request *request, const struct error *reason)
{
	if (request->state != REQUEST_RUNNING)
		request_fail(request, reason);
	else if (!request->abort)
		request->abort = reason;
}

void request_cancel(struct connection *connection, uint64_t id, const struct error *reason)
{
	struct request *request;

	TAILQ_FOREACH (request, &connection->requests, link)
		if (request->id == id)
			break;
	if (request)
		request_abort(request, reason);
}

void requests_abort(struct connection *connection, const struct error *reason)
{
	for (struct request *request = TAILQ_FIRST(&connection->requests), *next; request; request = next) {
		next = TAILQ_NEXT(request, link);
		request_abort(request, reason);
	}
}
