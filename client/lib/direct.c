/* Decides whether a call runs in this process, and runs it. */
#include "client/lib/direct.h"

#include <stdlib.h>

#define CHECK_INTERVAL_NS (100 * NS_PER_MS)

/* The kernels keep about 300 KiB on the stack. */
#define NEEDED_STACK_BYTES (512u << 10)

/* ---- Choosing ---- */

/* The daemon alone orders calls, waits for events and makes reports. */
static bool needs_daemon(const Moe__Submit *submit)
{
	return submit->rows == 0 || submit->ready_event || submit->report || submit->priority || submit->deadline_us ||
	       submit->alpha_case != MOE__SUBMIT__ALPHA__NOT_SET;
}

/* This is false too on a stack that is not the thread's own, such as a coroutine's. */
static bool has_room_on_stack(void)
{
	static _Thread_local struct {
		bool is_known;
		void *lowest;
		size_t size;
	} stack __attribute__((tls_model("initial-exec"))); /* Any other model would link libmoe to the loader. */
	pthread_attr_t attributes;

	if (!stack.is_known && pthread_getattr_np(pthread_self(), &attributes) == 0) {
		pthread_attr_getstack(&attributes, &stack.lowest, &stack.size);
		pthread_attr_destroy(&attributes);
	}
	stack.is_known = true;

	const uintptr_t room = (uintptr_t)__builtin_frame_address(0) - (uintptr_t)stack.lowest;
	return room >= NEEDED_STACK_BYTES && room <= stack.size;
}

/* Mapped weights outlive a daemon that was killed, so calls go on. But a new daemon needs the memory, and has to learn
 * of this client. So then the weights are let go, and calls fail until the caller reconnects. */
static void check_daemon(struct direct *direct, uint64_t now)
{
	const bool is_due = now - direct->checked_ns >= CHECK_INTERVAL_NS;

	pthread_mutex_lock(&direct->client->lock);
	if (is_due)
		pump_catch_up(direct->client);
	direct->is_orphan = direct->client->failure.code != 0;
	client_unlock(direct->client);
	if (!is_due)
		return;
	direct->checked_ns = now;

	const bool is_replaced = direct->is_orphan && client_finds_daemon(direct->client);
	for (struct lease *lease = direct->leases; lease < direct->leases + direct->n_leases; lease++)
		if (is_replaced || lease_is_revoked(direct, lease))
			lease_give_back(direct, lease);
}

static bool is_faster_here(struct moe_client *client)
{
	const uint32_t policy = client->direct_options.policy;

	if (policy == MOE_DIRECT_NEVER || direct_prepare(client, NULL) < 0)
		return false;
	return policy == MOE_DIRECT_ALWAYS || !client->direct->log->merge || client->direct->is_orphan;
}

/* ---- Preparing ---- */

struct local_call {
	const struct prepared_call *given;
	uint32_t index; /* of the layer, among the model's */
	const struct lease *lease;
	const struct backend_layer *layer;
	struct segment whole;
	const struct backend_adapter *adapters[MAX_ADAPTER_RANGES]; /* for each of the call's ranges */
};

static bool resolve_tensors(struct local_call *call)
{
	uint64_t addresses[N_TENSORS];

	for (int i = 0; i < N_TENSORS; i++) {
		const struct moe_buffer *buffer = call->given->buffers[i];

		if (buffer && buffer->kind != MOE_BUFFER_HOST)
			return false;
		addresses[i] = buffer ? (uintptr_t)buffer->data : 0;
	}
	return prepared_call_locate(call->given, &call->layer->sizes, addresses, &call->whole, NULL) == 0;
}

static bool resolve_adapters(struct direct *direct, struct local_call *call)
{
	const Moe__Submit *submit = &call->given->submit;
	const struct op_info *op = &op_table[call->whole.op];
	uint64_t first_free_row = 0;

	if (submit->n_adapters && !direct->adapters)
		direct->adapters = calloc(CALL_LOG_MAX_SLOTS, sizeof(struct backend_adapter *));
	for (size_t i = 0; i < submit->n_adapters; i++) {
		const Moe__AdapterRange *range = submit->adapters[i];
		size_t same = 0;

		/* A second lookup could find the lease revoked, and unmap what the first one gave. */
		while (submit->adapters[same]->adapter != range->adapter)
			same++;
		if (same == i) {
			const struct lease *lease = lease_get(direct, call->given->model, range->adapter, call->index);

			if (!lease || (lease->experts_only && op->routes))
				return false;
			call->adapters[i] = op->runs_experts ? lease->layers[call->index].weights : NULL;
		}
		call->adapters[i] = call->adapters[same];
		if (range->first_row < first_free_row)
			return false;
		first_free_row = range->first_row + range->rows;
	}
	return first_free_row <= submit->rows && (direct->adapters || !submit->n_adapters);
}

static bool resolve(struct direct *direct, struct local_call *call)
{
	const struct moe_model *model = call->given->model;
	const struct moe_layer_info *info = moe_model_layer(model, (uint32_t)call->given->submit.layer);

	if (!info)
		return false;
	call->index = (uint32_t)(info - model->layers);
	call->lease = lease_get(direct, model, 0, call->index);
	if (!call->lease)
		return false;
	call->layer = call->lease->layers[call->index].weights;
	return resolve_tensors(call) && resolve_adapters(direct, call) &&
	       direct->context->ops->reserve(direct->context, call->layer, NULL) == 0;
}

/* ---- Running ---- */

static void list_adapters(const struct local_call *call, uint32_t first_row, uint32_t rows,
			  const struct backend_adapter **out)
{
	const Moe__Submit *submit = &call->given->submit;

	memset(out, 0, rows * sizeof(struct backend_adapter *));
	for (size_t i = 0; i < submit->n_adapters; i++) {
		const Moe__AdapterRange *range = submit->adapters[i];
		const uint64_t end = MIN(range->first_row + range->rows, (uint64_t)first_row + rows);

		for (uint64_t row = MAX(range->first_row, first_row); row < end; row++)
			out[row - first_row] = call->adapters[i];
	}
}

static bool run_batch(struct direct *direct, const struct local_call *call, uint32_t first_row, uint32_t rows,
		      struct moe_result *result)
{
	struct segment segment = segment_slice(call->whole, first_row, rows);
	const uint32_t experts = call->layer->sizes.experts;
	const uint64_t start = now_ns();

	if (call->given->submit.n_adapters) {
		list_adapters(call, first_row, rows, direct->adapters);
		segment.adapters = direct->adapters;
	}
	if (context_run(direct->context, call->layer, &segment, 1, NULL) < 0 || segment_find_bad_id(&segment, experts))
		return false;

	const struct call_record record = { lease_number(direct, call->lease), call->index, .experts = experts,
					    .ends_call = first_row + rows == call->whole.rows,
					    .compute_ns = now_ns() - start };
	if (call_log_append(direct->log, record, &segment))
		rpc_notify(direct->client, COMMAND(READ_LOG, read_log, &(Moe__ReadLog)MOE__READ_LOG__INIT));
	result->compute_ns += record.compute_ns;
	result->batches++;
	result->batch_rows = MAX(result->batch_rows, rows);
	return true;
}

static bool run(struct direct *direct, const struct prepared_call *given, struct moe_result *result)
{
	struct local_call call;

	call.given = given;
	if (!resolve(direct, &call))
		return false;

	const uint32_t most =
		MIN(call.layer->max_rows, MIN(call.layer->max_slots, CALL_LOG_MAX_SLOTS) / call.whole.top_k);
	*result = (struct moe_result){ .batch_clients = 1 };
	for (uint32_t done = 0, rows; done < call.whole.rows; done += rows) {
		rows = MIN(call.whole.rows - done, most);
		if (!run_batch(direct, &call, done, rows, result))
			return false;
	}
	return true;
}

/* While one thread of a client runs a call, the calls of its other threads go through the daemon. */
bool direct_run(struct moe_client *client, const struct prepared_call *call, struct moe_result *ret)
{
	if (!(client->features & MOE_FEATURE_DIRECT_CPU) || client_check_process(client, NULL) < 0 ||
	    pthread_mutex_trylock(&client->direct_lock) != 0)
		return false;
	if (client->direct)
		check_daemon(client->direct, now_ns());

	const bool has_run = call->is_blocking && !needs_daemon(&call->submit) && has_room_on_stack() &&
			     is_faster_here(client) && run(client->direct, call, ret);
	pthread_mutex_unlock(&client->direct_lock);
	return has_run;
}
