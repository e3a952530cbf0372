#include "daemon/net/mailbox.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/buffers/memfd.h"
#include "daemon/net/closer.h"
#include "daemon/net/submit.h"

struct stored_call {
	struct layer_call call;
	struct call_adapter adapters[];
};

struct mailbox {
	struct connection *connection;
	LIST_ENTRY(mailbox) link;
	uint64_t id;
	bool is_closed;
	unsigned references; /* one while it is open, one for the bell's handle, and one for a call in flight */

	struct mailbox_poller *poller;
	struct polled_page polled;
	int bell; /* This is -1 until the client has asked for the bell. */
	uv_poll_t bell_poll;

	struct stored_call **calls; /* The call with the id N is at N - 1. */
	uint32_t n_calls;
	uint64_t call_bytes; /* What the calls count against the connection's quota. */

	uint32_t running;  /* The id of the call in flight, or 0. */
	uint32_t failures; /* The true count, since the client can overwrite the one in the page. */
};

/* ---- Closing ---- */

static void put(struct mailbox *mailbox)
{
	if (--mailbox->references)
		return;
	munmap(mailbox->polled.page, MAILBOX_BYTES);
	connection_put(mailbox->connection);
	free(mailbox);
}

/* The client may have queued descriptors in the bell, and closing those can block. */
static void on_bell_closed(uv_handle_t *handle)
{
	struct mailbox *mailbox = container_of(handle, struct mailbox, bell_poll);

	close_later(mailbox->bell);
	put(mailbox);
}

void mailbox_close(struct mailbox *mailbox, const struct error *reason)
{
	static const struct error withdrawn = { -ECANCELED, "the mailbox is closed" };
	struct connection *connection = mailbox->connection;
	struct mailbox_page *page = mailbox->polled.page;

	mailbox_failure_write(&page->end, 0, reason);
	page->dead = true;

	mailbox->is_closed = true;
	LIST_REMOVE(mailbox, link);
	mailbox_poller_remove(&mailbox->polled);
	if (mailbox_has_bell(mailbox))
		uv_close((uv_handle_t *)&mailbox->bell_poll, on_bell_closed);
	if (mailbox->running)
		requests_cancel(&connection->requester, mailbox->id, &withdrawn);

	for (uint32_t i = 0; i < mailbox->n_calls; i++)
		free(mailbox->calls[i]);
	free(mailbox->calls);
	quota_give_back(&connection->quota, QUOTA_PREPARED_BYTES, mailbox->call_bytes);
	quota_give_back(&connection->quota, QUOTA_MAILBOXES, 1);
	put(mailbox);
}

void mailboxes_close(struct connection *connection, const struct error *reason)
{
	for (struct mailbox *mailbox = LIST_FIRST(&connection->mailboxes), *next; mailbox; mailbox = next) {
		next = LIST_NEXT(mailbox, link);
		mailbox_close(mailbox, reason);
	}
}

/* ---- Running a call ---- */

/* The failure is in the page before the stream can pass. */
static void end_call(struct mailbox *mailbox, uint32_t id, const struct error *failure)
{
	struct mailbox_page *page = mailbox->polled.page;

	if (failure && page->checked == mailbox->failures)
		mailbox_failure_write(&page->failure, id, failure);
	if (failure)
		page->failures = ++mailbox->failures;
	page->progress++;
	mailbox_poller_add(mailbox->poller, &mailbox->polled);
	page->done = true;
}

static int admit(const struct request_sink *sink, struct error *err)
{
	const struct mailbox *mailbox = sink->context;
	const struct error *stop = mailbox->connection->set->stop;

	return stop ? error_set(err, stop->code, "%s", stop->message) : submit_admit(mailbox->connection, err);
}

static void note_progress(const struct request_sink *sink, uint32_t rows_done)
{
	const struct mailbox *mailbox = sink->context;

	mailbox->polled.page->progress++;
}

/* The page is not polled while a call is in flight, so a second one is found only here. */
static void finish(const struct request_sink *sink, const struct request_result *result, const struct error *failure)
{
	static const struct error overrun = { -EBUSY, "a call was posted while another was in flight; streams that run "
						      "at the same time each need their own mailbox" };
	struct mailbox *mailbox = sink->context;
	const uint32_t id = mailbox->running;

	mailbox->running = 0;
	if (!mailbox->is_closed && mailbox->polled.page->request)
		mailbox_close(mailbox, &overrun);
	else if (!mailbox->is_closed)
		end_call(mailbox, id, failure);
	submit_end(mailbox->connection);
	put(mailbox);
}

/* Runs the call's first rows, or all of them. Fewer rows lie within whatever all of them do. */
static int submit_rows(struct mailbox *mailbox, struct layer_call call, uint32_t rows, struct error *err)
{
	const struct request_sink sink = { admit, note_progress, finish, mailbox, mailbox->id };
	struct call_adapter adapters[CALL_MAX_ADAPTER_RANGES];

	call.rows = rows ? MIN(rows, call.rows) : call.rows;
	for (size_t i = 0; i < call.n_adapters; i++) {
		adapters[i] = call.adapters[i];
		adapters[i].first_row = MIN(adapters[i].first_row, call.rows);
		adapters[i].rows = MIN(adapters[i].rows, call.rows - adapters[i].first_row);
	}
	call.adapters = adapters;
	return executor_submit(&mailbox->connection->requester, &call, &sink, err);
}

static void start_call(struct polled_page *polled, uint32_t id)
{
	struct mailbox *mailbox = container_of(polled, struct mailbox, polled);
	struct error err;

	if (id > mailbox->n_calls) {
		error_format(&err, -EPROTO, "call %u was posted, and the mailbox has %u prepared calls", id,
			     mailbox->n_calls);
		mailbox_close(mailbox, &err);
		return;
	}
	polled->page->asleep = false;
	mailbox->running = id;
	mailbox->references++;
	if (submit_rows(mailbox, mailbox->calls[id - 1]->call, polled->page->rows, &err) < 0) {
		mailbox->running = 0;
		mailbox->references--;
		end_call(mailbox, id, &err);
	}
}

/* ---- The bell ---- */

/* Reading a descriptor would close it on this thread, so a peek first makes sure that there are only bytes. Returns
 * false if the bell has hung up or holds anything else. */
static bool drain_bell(int bell)
{
	char bytes[256];
	struct msghdr message = { .msg_iov = &(struct iovec){ bytes, sizeof bytes }, .msg_iovlen = 1 };

	const ssize_t n = recvmsg(bell, &message, MSG_PEEK | MSG_DONTWAIT);
	if (n < 0)
		return errno == EAGAIN || errno == EINTR;
	return n > 0 && !(message.msg_flags & MSG_CTRUNC) && recv(bell, bytes, (size_t)n, MSG_DONTWAIT) == n;
}

static void on_bell(uv_poll_t *poll, int status, int events)
{
	static const struct error broken = { -ECONNRESET, "the mailbox's bell was closed or misused" };
	struct mailbox *mailbox = container_of(poll, struct mailbox, bell_poll);

	if (status < 0 || !drain_bell(mailbox->bell))
		mailbox_close(mailbox, &broken);
	else if (!mailbox->running)
		mailbox_poller_add(mailbox->poller, &mailbox->polled);
}

bool mailbox_has_bell(const struct mailbox *mailbox)
{
	return mailbox->bell >= 0;
}

int mailbox_listen(struct mailbox *mailbox, int bell, struct error *err)
{
	int r = uv_poll_init(mailbox->connection->poll.loop, &mailbox->bell_poll, bell);
	if (r < 0)
		return error_set(err, r, "cannot watch the bell: %s", uv_strerror(r));
	mailbox->bell = bell;
	mailbox->references++;
	uv_poll_start(&mailbox->bell_poll, UV_READABLE, on_bell);
	return 0;
}

/* ---- Preparing calls ---- */

/* The array has room for the next power of two. */
static int make_room(struct mailbox *mailbox, struct error *err)
{
	const size_t n = mailbox->n_calls;

	if (n == MAILBOX_MAX_CALLS)
		return error_because(err, -ENOSPC, REASON_CONNECTION_LIMIT, "a mailbox may have %u prepared calls",
				     MAILBOX_MAX_CALLS);
	if (n & (n - 1))
		return 0;

	struct stored_call **calls = reallocarray(mailbox->calls, n ? 2 * n : 1, sizeof(struct stored_call *));
	if (!calls)
		return error_no_memory(err);
	mailbox->calls = calls;
	return 0;
}

int mailbox_prepare(struct mailbox *mailbox, const struct layer_call *call, uint32_t *ret_id, struct error *err)
{
	struct connection *connection = mailbox->connection;

	int r = executor_check_prepared(&connection->requester, call, err);
	if (r < 0)
		return r;

	const size_t adapter_bytes = call->n_adapters * sizeof *call->adapters;
	const size_t bytes = sizeof(struct stored_call) + adapter_bytes;
	r = quota_check(&connection->quota, QUOTA_PREPARED_BYTES, bytes, err);
	if (r == 0)
		r = make_room(mailbox, err);
	if (r < 0)
		return r;

	struct stored_call *stored = malloc(bytes);
	if (!stored)
		return error_no_memory(err);
	stored->call = *call;
	stored->call.adapters = memcpy(stored->adapters, call->adapters, adapter_bytes);
	quota_take(&connection->quota, QUOTA_PREPARED_BYTES, bytes);
	mailbox->call_bytes += bytes;
	mailbox->calls[mailbox->n_calls++] = stored;
	*ret_id = mailbox->n_calls;
	return 0;
}

/* ---- Opening ---- */

int mailbox_find(const struct connection *connection, uint64_t id, struct mailbox **ret, struct error *err)
{
	LIST_FOREACH (*ret, &connection->mailboxes, link)
		if ((*ret)->id == id)
			return 0;
	return error_because(err, -ENOENT, REASON_NO_RESOURCE, "this connection has no mailbox %" PRIu64, id);
}

int mailbox_open(struct connection *connection, struct mailbox_poller *poller, uint64_t id, struct mailbox **ret,
		 int *ret_fd, struct error *err)
{
	struct mailbox *mailbox;

	if (mailbox_find(connection, id, &mailbox, NULL) == 0)
		return error_set(err, -EEXIST, "this connection has a mailbox %" PRIu64 " already", id);

	int r = quota_check(&connection->quota, QUOTA_MAILBOXES, 1, err);
	if (r < 0)
		return r;
	mailbox = malloc(sizeof *mailbox);
	if (!mailbox)
		return error_no_memory(err);
	*mailbox = (struct mailbox){
		connection, .id = id, .references = 1, .poller = poller, .polled.on_request = start_call, .bell = -1,
	};

	const int fd = memfd_make_mapped(MAILBOX_BYTES, (void **)&mailbox->polled.page, err);
	if (fd < 0) {
		free(mailbox);
		return fd;
	}
	mailbox->polled.page->done = true;
	mailbox->polled.page->asleep = true;
	quota_take(&connection->quota, QUOTA_MAILBOXES, 1);
	connection_get(connection);
	LIST_INSERT_HEAD(&connection->mailboxes, mailbox, link);
	*ret = mailbox;
	*ret_fd = fd;
	return 0;
}
