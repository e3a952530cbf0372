/* Prepares a mailbox's calls, and puts them on a stream. */
#include <stdlib.h>

#include "client/lib/direct_gpu.h"
#include "common/util.h"

void mailbox_free_calls(struct moe_mailbox *mailbox)
{
	for (uint32_t i = 0; i < mailbox->n_calls; i++)
		free(mailbox->calls[i]);
	free(mailbox->calls);
}

static uint64_t row_bytes_of(struct stream_call *call, int tensor)
{
	return op_columns(call->whole.op, tensor, call->whole.top_k, &call->sizes) *
	       dtype_size(segment_view(&call->whole, tensor)->dtype);
}

/* ---- Preparing ---- */

static int reach_buffers(const struct moe_mailbox *mailbox, const struct prepared_call *given,
			 uint64_t ret_addresses[N_TENSORS], struct error *err)
{
	int r = 0;

	for (int i = 0; r == 0 && i < N_TENSORS; i++)
		if (given->buffers[i])
			r = buffer_reach_from(given->buffers[i], mailbox->link.gpu, &ret_addresses[i], err);
	return r;
}

static int ask_for_id(const struct moe_mailbox *mailbox, struct prepared_call *given, uint32_t *ret, struct error *err)
{
	struct moe_client *client = mailbox->handle.client;
	Moe__Prepare command = MOE__PREPARE__INIT;
	struct rpc rpc;

	command.mailbox = mailbox->id;
	command.call = &given->submit;
	int r = rpc_call(client, COMMAND(PREPARE, prepare, &command), -1, MOE__REPLY__BODY_PREPARED, &rpc, err);
	if (r != 0)
		return r;
	*ret = rpc.reply->prepared->call;
	rpc_clear(client, &rpc);
	if (*ret <= mailbox->n_calls || *ret > MAILBOX_MAX_CALLS)
		return error_set(err, -EPROTO, "the daemon gave a prepared call the id %u", *ret);
	return 0;
}

/* The daemon judges the call first, so that its errors are those of any other call. */
static int describe(const struct moe_mailbox *mailbox, struct prepared_call *given, struct stream_call *call,
		    struct error *err)
{
	const struct moe_layer_info *layer = moe_model_layer(given->model, (uint32_t)given->submit.layer);
	uint64_t addresses[N_TENSORS] = { 0 };

	int r = reach_buffers(mailbox, given, addresses, err);
	if (r == 0)
		r = ask_for_id(mailbox, given, &call->id, err);
	if (r != 0)
		return r;
	if (!layer)
		return error_set(err, -EPROTO, "the daemon prepared a call for a layer that it has not described");
	call->sizes = (struct layer_sizes){ layer->hidden, layer->expert_hidden, layer->experts, layer->top_k,
					    .vocabulary = layer->vocabulary };
	return prepared_call_locate(given, &call->sizes, addresses, &call->whole, err);
}

static int prepare(struct moe_mailbox *mailbox, struct prepared_call *given, uint32_t *ret_id, struct error *err)
{
	struct stream_call *call = calloc(1, sizeof *call);

	int r = call ? describe(mailbox, given, call, err) : error_no_memory(err);
	if (r == 0 && mailbox->direct)
		r = gpu_direct_add(mailbox->direct, call, given, err);
	if (r != 0) {
		free(call);
		return r;
	}
	mailbox->calls[call->id - 1] = call;
	*ret_id = mailbox->n_calls = call->id;
	return 0;
}

int moe_prepare(struct moe_mailbox *mailbox, const struct moe_call *call, uint32_t *ret_id, struct moe_error *err)
{
	struct prepared_call given;

	int r = client_check_process(mailbox->handle.client, as_error(err));
	if (r == 0)
		r = mailbox_watch_check(&mailbox->watch, as_error(err));
	if (r == 0)
		r = prepared_call_init(&given, mailbox->handle.client, call, as_error(err));
	if (r != 0)
		return r;
	r = prepare(mailbox, &given, ret_id, as_error(err));
	prepared_call_destroy(&given);
	return r;
}

static int find_call(const struct moe_mailbox *mailbox, uint32_t id, struct stream_call **ret, struct error *err)
{
	int r = client_check_process(mailbox->handle.client, err);
	if (r < 0)
		return r;
	if (id == 0 || id > mailbox->n_calls || !mailbox->calls[id - 1])
		return error_set(err, -EINVAL, "the mailbox has no prepared call %u", id);
	*ret = mailbox->calls[id - 1];
	return 0;
}

int moe_direct_check_call(struct moe_mailbox *mailbox, uint32_t id, struct moe_error *err)
{
	int r = find_call(mailbox, id, &(struct stream_call *){ NULL }, as_error(err));
	if (r < 0)
		return r;
	if (!mailbox->direct)
		return error_set(as_error(err), -ENOTSUP,
				 "the daemon lends no weights on a GPU; it needs --direct all");
	return gpu_direct_check_call(mailbox->direct, id, as_error(err));
}

/* ---- Running a call in its buffers ---- */

/* A second call could take the first one's place in the page before the daemon saw that, so it is refused here. */
static int begin_call(const struct moe_mailbox *mailbox, uint32_t id, struct stream_call **ret, struct error *err)
{
	int r = find_call(mailbox, id, ret, err);

	if (r == 0 && mailbox->unjoined)
		return error_set(err, -EBUSY, "a mailbox carries one call at a time; call moe_join() first");
	return r;
}

/* Returns as gpu_direct_run() does. */
static int try_direct(const struct moe_mailbox *mailbox, uint32_t id, const struct segment *whole, void *stream,
		      struct error *err)
{
	return mailbox->direct ? gpu_direct_run(mailbox->direct, id, whole, stream, err) : 0;
}

static int post(struct moe_mailbox *mailbox, struct stream_call *call, uint32_t rows, void *stream, struct error *err)
{
	const struct view *y = &call->whole.y;
	struct stream_post post = { call->id, rows };

	int r = mailbox_watch_check(&mailbox->watch, err);
	if (r < 0)
		return r;
	if (y->dtype)
		post.y = (struct device_rows){ y->address, y->stride, row_bytes_of(call, TENSOR_Y), rows };
	mailbox_watch_wake(&mailbox->watch);
	return stream_link_post(&mailbox->link, &post, stream, err);
}

int moe_enqueue(struct moe_mailbox *mailbox, uint32_t id, void *stream, struct moe_error *err)
{
	struct stream_call *call;

	int r = begin_call(mailbox, id, &call, as_error(err));
	if (r != 0)
		return r;
	r = try_direct(mailbox, id, &call->whole, stream, as_error(err));
	if (r > 0)
		mailbox->unjoined = UNJOINED_DIRECT;
	else if (r == 0 && (r = post(mailbox, call, call->whole.rows, stream, as_error(err))) == 0)
		mailbox->unjoined = UNJOINED_POSTED;
	return MIN(r, 0);
}

int moe_join(struct moe_mailbox *mailbox, void *stream, struct moe_error *err)
{
	const bool is_direct = mailbox->unjoined == UNJOINED_DIRECT;
	int r = client_check_process(mailbox->handle.client, as_error(err));

	mailbox->unjoined = UNJOINED_NONE;
	return r < 0 || is_direct ? r : stream_link_wait(&mailbox->link, stream, as_error(err));
}

/* ---- Running a call on the caller's own tensors ---- */

static int move_tensor(struct stream_call *call, int tensor, uint64_t address, struct view *view, struct error *err)
{
	if (!address || op_use(call->whole.op, tensor, &call->sizes) == USE_IGNORED)
		return 0;
	if (!view->dtype)
		return error_set(err, -EINVAL, "it has an address, but the call was prepared without it");
	if (view->stride != row_bytes_of(call, tensor))
		return error_set(err, -EINVAL, "it has an address, so the call must be prepared with dense rows");
	if (address % dtype_size(view->dtype))
		return error_set(err, -EINVAL, "its address is not aligned for %s", dtype_name(view->dtype));
	view->address = address;
	return 0;
}

/* Gives the call's segment with the caller's rows and addresses. */
static int apply_arguments(struct stream_call *call, const struct moe_arguments *given, struct segment *ret,
			   struct error *err)
{
	struct moe_arguments own;

	int r = copy_sized(&own, sizeof own, SIZE_UP_TO(struct moe_arguments, logits), given, "moe_arguments", err);
	if (r != 0)
		return r;
	if (own.rows > call->whole.rows)
		return error_set(err, -ERANGE, "%u rows are more than the %u of the prepared call", own.rows,
				 call->whole.rows);

	const void *const addresses[N_TENSORS] = { own.x, own.y, own.ids, own.weights, own.token_ids, own.logits };
	*ret = segment_slice(call->whole, 0, own.rows);
	for (int i = 0; own.rows && r == 0 && i < N_TENSORS; i++)
		if ((r = move_tensor(call, i, (uintptr_t)addresses[i], segment_view(ret, i), err)) < 0)
			error_prefix(err, "%s", segment_tensor_name(i));
	return r;
}

/* Copies the inputs to the call's buffers, or the outputs from them. */
static int copy_tensors(const struct moe_mailbox *mailbox, struct stream_call *call, struct segment *own,
			enum tensor_use use, void *stream, struct error *err)
{
	int r = 0;

	for (int i = 0; r == 0 && i < N_TENSORS; i++) {
		const struct view *shared = segment_view(&call->whole, i), *given = segment_view(own, i);
		const struct view *from = use == USE_READ ? given : shared, *to = use == USE_READ ? shared : given;

		if (given->address != shared->address && op_use(own->op, i, &call->sizes) & use)
			r = stream_link_copy(&mailbox->link, to->address, from->address, own->rows * given->stride,
					     stream, err);
	}
	return r;
}

static int run_in_daemon(struct moe_mailbox *mailbox, struct stream_call *call, struct segment *own, void *stream,
			 struct error *err)
{
	int r = copy_tensors(mailbox, call, own, USE_READ, stream, err);
	if (r == 0)
		r = post(mailbox, call, own->rows, stream, err);
	if (r == 0)
		r = stream_link_wait(&mailbox->link, stream, err);
	return r < 0 ? r : copy_tensors(mailbox, call, own, USE_WRITTEN, stream, err);
}

int moe_launch(struct moe_mailbox *mailbox, uint32_t id, const struct moe_arguments *arguments, void *stream,
	       struct moe_error *err)
{
	struct stream_call *call;
	struct segment own;

	int r = begin_call(mailbox, id, &call, as_error(err));
	if (r == 0)
		r = apply_arguments(call, arguments, &own, as_error(err));
	if (r != 0 || own.rows == 0)
		return r;
	r = try_direct(mailbox, id, &own, stream, as_error(err));
	return r == 0 ? run_in_daemon(mailbox, call, &own, stream, as_error(err)) : MIN(r, 0);
}
