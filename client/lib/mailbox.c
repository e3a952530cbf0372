/* The client's end of a mailbox: opening it, preparing calls, and putting them on a stream. */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/lib/call.h"
#include "client/lib/mailbox_watch.h"
#include "client/lib/stream_link.h"
#include "common/dtype.h"
#include "common/util.h"

struct moe_mailbox {
	struct client_handle handle;
	uint64_t id; /* This is 0 until the daemon has been asked for the mailbox. */
	struct stream_link link;
	struct mailbox_watch watch;
	bool is_watched;

	/* The y of the call with the id N is at N - 1. It has a stride of 0 if this process never learnt of the call.
	 */
	struct device_rows *outputs;
	bool awaits_join;
};

/* ---- Opening and closing ---- */

/* It does not wait for the answer, since the daemon may be what has failed. */
static void send_close(const struct moe_mailbox *mailbox)
{
	Moe__CloseMailbox command = MOE__CLOSE_MAILBOX__INIT;

	command.mailbox = mailbox->id;
	rpc_notify(mailbox->handle.client, COMMAND(CLOSE_MAILBOX, close_mailbox, &command));
}

/* A page that the GPU knows stays mapped, because a stream or a graph may still name it. */
static void mailbox_free(struct moe_mailbox *mailbox)
{
	if (mailbox->is_watched && client_check_process(mailbox->handle.client, NULL) == 0)
		mailbox_watch_stop(&mailbox->watch);
	if (mailbox->id)
		send_close(mailbox);
	if (mailbox->watch.bell >= 0)
		close(mailbox->watch.bell);
	if (mailbox->link.page && !mailbox->link.device_page)
		munmap(mailbox->link.page, MAILBOX_BYTES);
	if (mailbox->link.gpu)
		client_gpu_close(mailbox->link.gpu);
	free(mailbox->outputs);
	free(mailbox);
}

void moe_mailbox_close(struct moe_mailbox *mailbox)
{
	if (!mailbox)
		return;
	client_handle_remove(&mailbox->handle);
	mailbox_free(mailbox);
}

static void destroy_mailbox(struct client_handle *handle)
{
	moe_mailbox_close(container_of(handle, struct moe_mailbox, handle));
}

/* Returns the descriptor that answers the command. */
static int fetch_descriptor(struct moe_client *client, Moe__Command *command, struct error *err)
{
	struct rpc rpc;

	int r = rpc_call_for_fd(client, command, MOE__REPLY__BODY_DONE, client->timeout_ms, &rpc, err);
	return r < 0 ? r : rpc_take_fd(client, &rpc, err);
}

static int open_page(struct moe_mailbox *mailbox, struct error *err)
{
	Moe__Command *command = COMMAND(OPEN_MAILBOX, open_mailbox, &(Moe__OpenMailbox)MOE__OPEN_MAILBOX__INIT);
	void *page;

	const int fd = fetch_descriptor(mailbox->handle.client, command, err);
	mailbox->id = command->id; /* The daemon may open the mailbox even after a timeout. */
	if (fd < 0)
		return fd;

	int r = map_shared_memory(fd, MAILBOX_BYTES, &page, err);
	close(fd);
	if (r < 0)
		return r;
	mailbox->link.page = mailbox->watch.page = page;
	return client_gpu_pin(mailbox->link.gpu, page, MAILBOX_BYTES, &mailbox->link.device_page, &(bool){ false },
			      err);
}

static int open_bell(struct moe_mailbox *mailbox, struct error *err)
{
	Moe__OpenBell command = MOE__OPEN_BELL__INIT;

	command.mailbox = mailbox->id;
	int r = mailbox->watch.bell =
		fetch_descriptor(mailbox->handle.client, COMMAND(OPEN_BELL, open_bell, &command), err);
	if (r >= 0)
		r = mailbox_watch_start(&mailbox->watch, err);
	mailbox->is_watched = r == 0;
	return r;
}

static int set_up(struct moe_mailbox *mailbox, struct error *err)
{
	mailbox->outputs = calloc(MAILBOX_MAX_CALLS, sizeof *mailbox->outputs);
	if (!mailbox->outputs)
		return error_no_memory(err);

	int r = client_gpu_open_current(&mailbox->link.gpu, err);
	if (r == 0)
		r = open_page(mailbox, err);
	if (r == 0)
		r = stream_link_probe(&mailbox->link, mailbox->watch.timeout_ms, err);
	return r < 0 ? r : open_bell(mailbox, err);
}

int moe_mailbox_open(struct moe_client *client, struct moe_mailbox **ret, struct moe_error *err)
{
	int r = client_check_process(client, as_error(err));
	if (r < 0)
		return r;
	if (!(client->features & MOE_FEATURE_MAILBOX))
		return error_set(as_error(err), -ENOTSUP, "moed %s has no mailboxes for stream-ordered calls",
				 client->daemon_version);

	struct moe_mailbox *mailbox = calloc(1, sizeof *mailbox);
	if (!mailbox)
		return error_no_memory(as_error(err));
	mailbox->handle.client = client;
	mailbox->watch.bell = -1;
	mailbox->watch.timeout_ms =
		client->timeout_ms == MOE_FOREVER ? DEFAULT_TIMEOUT_MS : (uint32_t)client->timeout_ms;

	r = set_up(mailbox, as_error(err));
	if (r < 0) {
		mailbox_free(mailbox);
		return r;
	}
	client_handle_add(&mailbox->handle, client, destroy_mailbox);
	*ret = mailbox;
	return 0;
}

/* ---- Preparing calls ---- */

static int check_alive(const struct moe_mailbox *mailbox, struct error *err)
{
	int r = client_check_process(mailbox->handle.client, err);

	return r < 0 ? r : mailbox_watch_check(&mailbox->watch, err);
}

/* Lets the mailbox's GPU reach each of the call's buffers, and gives the address at which it sees that of y. */
static int reach_buffers(const struct moe_mailbox *mailbox, const struct prepared_call *call, uint64_t *ret_y_buffer,
			 struct error *err)
{
	uint64_t addresses[N_TENSORS] = { 0 };
	int r = 0;

	for (int i = 0; r == 0 && i < N_TENSORS; i++)
		if (call->buffers[i])
			r = buffer_reach_from(call->buffers[i], mailbox->link.gpu, &addresses[i], err);
	*ret_y_buffer = addresses[TENSOR_Y];
	return r;
}

/* The daemon has checked the call, so y lies within its buffer. */
static struct device_rows rows_of_y(const struct prepared_call *call, uint64_t buffer)
{
	const Moe__Submit *submit = &call->submit;
	const struct moe_layer_info *layer = moe_model_layer(call->model, (uint32_t)submit->layer);

	if (!submit->y || !layer)
		return (struct device_rows){ .stride = 1 };

	const uint64_t columns = submit->op == MOE__OP__OP_EXPERTS ? layer->expert_hidden : layer->hidden;
	const uint64_t stride = submit->rows > 1 && submit->y->row_stride ? submit->y->row_stride : columns;
	const uint64_t element = dtype_size((enum dtype)submit->y->dtype);
	return (struct device_rows){ buffer + submit->y->offset, stride * element, columns * element, submit->rows };
}

static int prepare(struct moe_mailbox *mailbox, struct prepared_call *call, uint32_t *ret_id, struct error *err)
{
	struct moe_client *client = mailbox->handle.client;
	Moe__Prepare command = MOE__PREPARE__INIT;
	uint64_t y_buffer;
	struct rpc rpc;

	command.mailbox = mailbox->id;
	command.call = &call->submit;
	int r = reach_buffers(mailbox, call, &y_buffer, err);
	if (r == 0)
		r = rpc_call(client, COMMAND(PREPARE, prepare, &command), -1, MOE__REPLY__BODY_PREPARED, &rpc, err);
	if (r != 0)
		return r;

	const uint32_t id = rpc.reply->prepared->call;
	rpc_clear(client, &rpc);
	if (id == 0 || id > MAILBOX_MAX_CALLS)
		return error_set(err, -EPROTO, "the daemon gave a prepared call the id %u", id);
	mailbox->outputs[id - 1] = rows_of_y(call, y_buffer);
	*ret_id = id;
	return 0;
}

int moe_prepare(struct moe_mailbox *mailbox, const struct moe_call *call, uint32_t *ret_id, struct moe_error *err)
{
	struct prepared_call prepared;

	int r = check_alive(mailbox, as_error(err));
	if (r == 0)
		r = prepared_call_init(&prepared, mailbox->handle.client, call, as_error(err));
	if (r != 0)
		return r;
	r = prepare(mailbox, &prepared, ret_id, as_error(err));
	prepared_call_destroy(&prepared);
	return r;
}

/* ---- Running them ---- */

/* A second call could take the first one's place in the page before the daemon saw that, so it is refused here. */
int moe_enqueue(struct moe_mailbox *mailbox, uint32_t id, void *stream, struct moe_error *err)
{
	int r = check_alive(mailbox, as_error(err));
	if (r < 0)
		return r;
	if (id == 0 || id > MAILBOX_MAX_CALLS || mailbox->outputs[id - 1].stride == 0)
		return error_set(as_error(err), -EINVAL, "the mailbox has no prepared call %u", id);
	if (mailbox->awaits_join)
		return error_set(as_error(err), -EBUSY, "a mailbox carries one call at a time; call moe_join() first");

	mailbox_watch_wake(&mailbox->watch);
	r = stream_link_post(&mailbox->link, id, &mailbox->outputs[id - 1], stream, as_error(err));
	mailbox->awaits_join = r == 0;
	return r;
}

int moe_join(struct moe_mailbox *mailbox, void *stream, struct moe_error *err)
{
	int r = client_check_process(mailbox->handle.client, as_error(err));

	mailbox->awaits_join = false;
	return r < 0 ? r : stream_link_wait(&mailbox->link, stream, as_error(err));
}

void moe_mailbox_wake(struct moe_mailbox *mailbox)
{
	mailbox_watch_wake(&mailbox->watch);
}

int moe_mailbox_check(struct moe_mailbox *mailbox, struct moe_error *err)
{
	int r = client_check_process(mailbox->handle.client, as_error(err));

	if (r == 0)
		r = mailbox_page_take_failure(mailbox->link.page, as_error(err));
	return r < 0 ? r : mailbox_watch_check(&mailbox->watch, as_error(err));
}
