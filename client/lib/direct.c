/* Decides whether a call runs on this process's CPU threads, and runs it. */
#include "client/lib/direct.h"

#include <stdlib.h>

#define CHECK_INTERVAL_NS (100 * NS_PER_MS)

/* The kernels keep about 300 KiB on the stack. */
#define NEEDED_STACK_BYTES (512u << 10)

/* ---- Choosing ---- */

bool direct_needs_daemon(const Moe__Submit *submit)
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
void direct_look_at_daemon(struct direct *direct)
{
	const uint64_t now = now_ns();
	const bool is_due = now - direct->checked_ns >= CHECK_INTERVAL_NS;

	pthread_mutex_lock(&direct->client->lock);
	if (is_due)
		pump_catch_up(direct->client);
	direct->is_orphan = direct->client->failure.code != 0;
	client_unlock(direct->client);
	if (is_due) {
		direct->checked_ns = now;
		direct->is_replaced |= direct->is_orphan && !direct->is_replaced && client_finds_daemon(direct->client);
	}
}

static void let_go_if_revoked(struct direct *direct)
{
	direct_look_at_daemon(direct);
	for (struct lease *lease = direct->leases; lease < direct->leases + direct->n_leases; lease++)
		if (lease->mapper == &direct->cpu_mapper && lease_is_revoked(direct, lease))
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
	struct call_weights weights;
	struct segment whole;
	struct range_weights ranges[MAX_ADAPTER_RANGES];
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
	return prepared_call_locate(call->given, &call->weights.layer->sizes, addresses, &call->whole, NULL) == 0;
}

static bool has_sound_ranges(const Moe__Submit *submit)
{
	uint64_t first_free_row = 0;

	for (size_t i = 0; i < submit->n_adapters; i++) {
		if (submit->adapters[i]->first_row < first_free_row)
			return false;
		first_free_row = submit->adapters[i]->first_row + submit->adapters[i]->rows;
	}
	return first_free_row <= submit->rows;
}

static bool resolve(struct direct *direct, struct local_call *call)
{
	const Moe__Submit *submit = &call->given->submit;

	if (submit->n_adapters && !direct->adapters)
		direct->adapters = calloc(CALL_LOG_MAX_SLOTS, sizeof(struct backend_adapter *));
	if ((submit->n_adapters && !direct->adapters) || !has_sound_ranges(submit) || (int)submit->op < OP_EXPERTS ||
	    (int)submit->op >= OP_END)
		return false;
	call->weights = (struct call_weights){ &direct->cpu_mapper, submit, call->ranges };
	return layer_name_find(call->given->model, (uint32_t)submit->layer, &call->weights.name) &&
	       call_weights_borrow(direct, &call->weights, NULL) == 0 && resolve_tensors(call) &&
	       direct->context->ops->reserve(direct->context, call->weights.layer, NULL) == 0;
}

/* ---- Running ---- */

void direct_log(struct direct *direct, const struct call_weights *weights, const struct segment *segment,
		bool ends_call, uint64_t compute_ns)
{
	const struct call_record record = { lease_number(direct, weights->lease), weights->name.index,
					    .experts = weights->layer->sizes.experts, .ends_call = ends_call,
					    .compute_ns = compute_ns };

	if (call_log_append(direct->log, record, segment))
		rpc_notify(direct->client, COMMAND(READ_LOG, read_log, &(Moe__ReadLog)MOE__READ_LOG__INIT));
}

static bool run_batch(struct direct *direct, const struct local_call *call, uint32_t first_row, uint32_t rows,
		      struct moe_result *result)
{
	const struct backend_layer *layer = call->weights.layer;
	struct segment segment = segment_slice(call->whole, first_row, rows);
	const uint64_t start = now_ns();

	if (call->given->submit.n_adapters) {
		call_weights_list_adapters(&call->weights, first_row, rows, direct->adapters);
		segment.adapters = direct->adapters;
	}
	if (context_run(direct->context, layer, &segment, 1, NULL) < 0 ||
	    segment_find_bad_id(&segment, layer->sizes.experts))
		return false;

	const uint64_t compute_ns = now_ns() - start;
	direct_log(direct, &call->weights, &segment, first_row + rows == call->whole.rows, compute_ns);
	result->compute_ns += compute_ns;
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

	const struct backend_layer *layer = call.weights.layer;
	const uint32_t most = MIN(layer->max_rows, MIN(layer->max_slots, CALL_LOG_MAX_SLOTS) / call.whole.top_k);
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
		let_go_if_revoked(client->direct);

	const bool has_run = call->is_blocking && !direct_needs_daemon(&call->submit) && has_room_on_stack() &&
			     is_faster_here(client) && run(client->direct, call, ret);
	pthread_mutex_unlock(&client->direct_lock);
	return has_run;
}
