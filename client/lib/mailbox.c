#include "client/lib/mailbox.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/lib/direct_gpu.h"
#include "common/util.h"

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
	if (mailbox->direct)
		gpu_direct_close(mailbox->direct);
	mailbox_free_calls(mailbox);
	if (mailbox->id)
		send_close(mailbox);
	if (mailbox->watch.bell >= 0)
		close(mailbox->watch.bell);
	if (mailbox->link.page && !mailbox->link.device_page)
		munmap(mailbox->link.page, MAILBOX_BYTES);
	if (mailbox->link.gpu)
		client_gpu_close(mailbox->link.gpu);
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
	mailbox->calls = calloc(MAILBOX_MAX_CALLS, sizeof(struct stream_call *));
	if (!mailbox->calls)
		return error_no_memory(err);

	int r = client_gpu_open_current(&mailbox->link.gpu, err);
	if (r == 0 && mailbox->handle.client->features & MOE_FEATURE_DIRECT_GPU)
		r = gpu_direct_open(mailbox->handle.client, mailbox->link.gpu, &mailbox->direct, err);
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

/* ---- Around a step ---- */

void moe_mailbox_wake(struct moe_mailbox *mailbox)
{
	mailbox_watch_wake(&mailbox->watch);
}

/* A call that is posted in a dead mailbox leaves `done` clear. After a timeout, the daemon may still have set it. */
static int take_lost_call(struct moe_mailbox *mailbox, struct error *err)
{
	struct mailbox_page *page = mailbox->link.page;

	if (!page->dead)
		return 0;

	const bool is_untold = mailbox->watch.verdict == -ETIMEDOUT && !mailbox->has_told_of_timeout;
	mailbox->has_told_of_timeout |= is_untold;
	return !atomic_exchange(&page->done, true) || is_untold ? mailbox_watch_check(&mailbox->watch, err) : 0;
}

int moe_mailbox_check(struct moe_mailbox *mailbox, struct moe_error *err)
{
	int r = client_check_process(mailbox->handle.client, as_error(err));

	if (r == 0 && mailbox->direct)
		r = gpu_direct_check(mailbox->direct, as_error(err));
	if (r == 0)
		r = mailbox_page_take_failure(mailbox->link.page, as_error(err));
	return r < 0 ? r : take_lost_call(mailbox, as_error(err));
}
