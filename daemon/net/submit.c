/* Turns a Submit command into a call for the executor, and the request's progress and result into replies. */
#include "daemon/net/submit.h"

#include "daemon/net/command.h"

ASSERT_WIRE_ENUMS(OP_, DTYPE_);
_Static_assert(MAX_ADAPTER_RANGES == CALL_MAX_ADAPTER_RANGES, "the protocol's limit is that of a call");

int submit_admit(struct connection *connection, struct error *err)
{
	int r = quota_check(&connection->quota, QUOTA_REQUESTS, 1, err);
	if (r < 0)
		return r;
	quota_take(&connection->quota, QUOTA_REQUESTS, 1);
	connection_begin_command(connection);
	return 0;
}

void submit_end(struct connection *connection)
{
	quota_give_back(&connection->quota, QUOTA_REQUESTS, 1);
	connection_end_command(connection);
}

static int admit(const struct request_sink *sink, struct error *err)
{
	return submit_admit(sink->context, err);
}

static void send_progress(const struct request_sink *sink, uint32_t rows_done)
{
	Moe__Progress progress = MOE__PROGRESS__INIT;

	/* Each report includes the earlier ones, so a client that is not reading loses nothing by missing some. */
	progress.rows_done = rows_done;
	if (!connection_is_congested(sink->context))
		connection_reply(sink->context, REPLY(sink->id, PROGRESS, progress, &progress));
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

static void send_result(struct connection *connection, uint64_t id, const struct request_result *result)
{
	Moe__Result out = MOE__RESULT__INIT;
	Moe__RoutingReport report;

	out.queue_ns = result->queue_ns;
	out.compute_ns = result->compute_ns;
	out.batches = result->batches;
	out.batch_rows = result->batch_rows;
	out.batch_clients = result->batch_clients;
	if (result->routing)
		describe_routing(out.report = &report, result->routing, result->load_balance_alpha);
	connection_reply(connection, REPLY(id, RESULT, result, &out));
}

static void finish(const struct request_sink *sink, const struct request_result *result, const struct error *failure)
{
	struct connection *connection = sink->context;

	if (failure)
		connection_refuse(connection, sink->id, failure);
	else
		send_result(connection, sink->id, result);
	submit_end(connection);
}

static struct call_tensor read_tensor(const Moe__Tensor *tensor)
{
	if (!tensor)
		return (struct call_tensor){ .given = false };
	return (struct call_tensor){ true,	     (enum dtype)tensor->dtype, tensor->buffer,
				     tensor->offset, tensor->row_stride,	tensor->scale };
}

struct layer_call submit_read(const struct connection *connection, const Moe__Submit *submit,
			      struct call_adapter adapters[MAX_ADAPTER_RANGES])
{
	const struct config *config = connection->requester.executor->config;
	const bool own_alpha = submit->alpha_case == MOE__SUBMIT__ALPHA_LOAD_BALANCE_ALPHA;
	const struct layer_call call = {
		.model = submit->model,
		.layer = submit->layer,
		.op = (int)submit->op,
		.rows = submit->rows,
		.top_k = submit->top_k,
		.tensors[TENSOR_X] = read_tensor(submit->x),
		.tensors[TENSOR_Y] = read_tensor(submit->y),
		.tensors[TENSOR_IDS] = read_tensor(submit->ids),
		.tensors[TENSOR_WEIGHTS] = read_tensor(submit->weights),
		.tensors[TENSOR_TOKEN_IDS] = read_tensor(submit->token_ids),
		.tensors[TENSOR_LOGITS] = read_tensor(submit->logits),
		.adapters = adapters,
		.n_adapters = submit->n_adapters,
		.ready_event = submit->ready_event,
		.priority = submit->priority,
		.deadline_us = submit->deadline_us,
		.report = submit->report,
		.load_balance_alpha = own_alpha ? submit->load_balance_alpha : config->load_balance_alpha,
	};

	for (size_t i = 0; i < MIN(submit->n_adapters, MAX_ADAPTER_RANGES); i++) {
		const Moe__AdapterRange *range = submit->adapters[i];

		adapters[i] = (struct call_adapter){ range->adapter, range->first_row, range->rows };
	}
	return call;
}

int submit_command(struct connection *connection, uint64_t id, const Moe__Submit *submit, struct error *err)
{
	const struct request_sink sink = { admit, send_progress, finish, connection, id };
	struct call_adapter adapters[MAX_ADAPTER_RANGES];
	const struct layer_call call = submit_read(connection, submit, adapters);

	return executor_submit(&connection->requester, &call, &sink, err);
}
