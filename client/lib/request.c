#include <stdlib.h>

#include "client/lib/direct.h"
#include "common/util.h"

struct moe_request {
	struct client_handle handle;
	struct prepared_call call;
	struct rpc rpc;
	bool ran_directly; /* The last submission has succeeded in this process, and `result` describes it. */
	struct moe_result result;
	struct moe_routing_report report;
};

static void destroy_request(struct client_handle *handle)
{
	moe_request_free(container_of(handle, struct moe_request, handle));
}

int moe_request_create(struct moe_client *client, const struct moe_call *call, struct moe_request **ret,
		       struct moe_error *err)
{
	int r = client_check_process(client, as_error(err));
	if (r < 0)
		return r;

	struct moe_request *request = malloc(sizeof *request);
	if (!request)
		return error_no_memory(as_error(err));

	request->rpc = RPC_INIT;
	request->ran_directly = false;
	r = prepared_call_init(&request->call, client, call, as_error(err));
	if (r < 0) {
		free(request);
		return r;
	}
	client_handle_add(&request->handle, client, destroy_request);
	*ret = request;
	return 0;
}

void moe_request_free(struct moe_request *request)
{
	if (!request)
		return;
	rpc_clear(request->handle.client, &request->rpc);
	client_handle_remove(&request->handle);
	prepared_call_destroy(&request->call);
	free(request);
}

int moe_submit(struct moe_request *request, struct moe_error *err)
{
	struct moe_client *client = request->handle.client;

	request->ran_directly =
		(!request->rpc.id || moe_request_done(request)) && direct_run(client, &request->call, &request->result);
	if (request->ran_directly)
		return 0;
	return rpc_start(client, &request->rpc, COMMAND(SUBMIT, submit, &request->call.submit), -1, as_error(err));
}

int moe_cancel(struct moe_request *request, struct moe_error *err)
{
	return rpc_cancel(request->handle.client, &request->rpc, as_error(err));
}

static int wait_for(struct moe_request *request, uint64_t rows, int32_t timeout_ms, struct error *err)
{
	if (request->ran_directly)
		return 0;
	return rpc_wait(request->handle.client, &request->rpc, MOE__REPLY__BODY_RESULT, rows, timeout_ms, err);
}

int moe_wait(struct moe_request *request, int32_t timeout_ms, struct moe_error *err)
{
	return wait_for(request, UNTIL_FINAL_REPLY, timeout_ms, as_error(err));
}

int moe_wait_rows(struct moe_request *request, uint32_t rows, int32_t timeout_ms, struct moe_error *err)
{
	if (rows > request->call.submit.rows)
		return error_set(as_error(err), -EINVAL, "cannot wait for %u rows of a request that has %u", rows,
				 (uint32_t)request->call.submit.rows);
	return wait_for(request, rows, timeout_ms, as_error(err));
}

/* Another thread may be taking in this request's replies. */
static const Moe__Result *outcome(const struct moe_request *request, uint32_t *ret_rows_done)
{
	*ret_rows_done = 0;
	if (client_lock(request->handle.client, NULL) < 0)
		return NULL;

	const Moe__Reply *reply = request->rpc.reply;
	bool succeeded = reply && reply->body_case == MOE__REPLY__BODY_RESULT;
	*ret_rows_done = succeeded ? (uint32_t)request->call.submit.rows : (uint32_t)request->rpc.progress;
	client_unlock(request->handle.client);
	return succeeded ? reply->result : NULL;
}

int moe_request_done(const struct moe_request *request)
{
	struct moe_client *client = request->handle.client;

	if (client_lock(client, NULL) < 0)
		return true;

	bool done = !request->rpc.in_flight || client->failure.code;
	client_unlock(client);
	return done;
}

uint32_t moe_request_rows_done(const struct moe_request *request)
{
	uint32_t rows_done;

	if (request->ran_directly)
		return (uint32_t)request->call.submit.rows;
	outcome(request, &rows_done);
	return rows_done;
}

const struct moe_result *moe_request_result(struct moe_request *request)
{
	if (request->ran_directly)
		return &request->result;

	const Moe__Result *result = outcome(request, &(uint32_t){ 0 });
	if (!result)
		return NULL;

	const Moe__RoutingReport *report = result->report;
	request->result = (struct moe_result){
		.queue_ns = result->queue_ns,
		.compute_ns = result->compute_ns,
		.batches = result->batches,
		.batch_rows = result->batch_rows,
		.batch_clients = result->batch_clients,
		.report = report ? &request->report : NULL,
	};
	if (report)
		request->report = (struct moe_routing_report){
			.n_experts = (uint32_t)report->n_expert_counts,
			.most_loaded = report->most_loaded,
			.least_loaded = report->least_loaded,
			.expert_counts = report->expert_counts,
			.imbalance = report->imbalance,
			.imbalance_level = report->imbalance_level,
			.load_balance_loss = report->load_balance_loss,
			.z_loss = report->z_loss,
			.chance_imbalance = report->chance_imbalance,
		};
	return &request->result;
}

int moe_run(struct moe_client *client, const struct moe_call *call, struct moe_error *err)
{
	struct moe_request request = { .handle.client = client, .rpc = RPC_INIT };

	int r = prepared_call_init(&request.call, client, call, as_error(err));
	if (r < 0)
		return r;
	request.call.is_blocking = true;
	r = moe_submit(&request, err);
	if (r == 0)
		while ((r = moe_wait(&request, MOE_FOREVER, err)) == -EINTR)
			continue;
	if (!request.ran_directly)
		rpc_clear(client, &request.rpc);
	prepared_call_destroy(&request.call);
	return r;
}
