/* The commands that open a mailbox, prepare its calls and close it. */
#include <sys/socket.h>
#include <unistd.h>

#include "daemon/net/command.h"
#include "daemon/net/mailbox.h"
#include "daemon/net/net.h"
#include "daemon/net/submit.h"

static int open_mailbox(struct connection *connection, uint64_t id, struct error *err)
{
	struct mailbox *mailbox;
	int fd;

	int r = mailbox_open(connection, &net_of(connection)->mailbox_poller, id, &mailbox, &fd, err);
	if (r < 0)
		return r;
	r = connection_pass_fd(connection, DONE(id), fd, err);
	close(fd);
	if (r < 0)
		mailbox_close(mailbox, err);
	return r;
}

/* Once the client has its end, a failure shows as a bell that hangs up. */
static int pass_bell(struct connection *connection, uint64_t id, struct mailbox *mailbox, const int ends[2],
		     struct error *err)
{
	if (ends[0] >= connection->channel.fd_limit)
		return error_because(err, -EMFILE, REASON_DAEMON_LIMIT, OUT_OF_DESCRIPTORS);

	int r = connection_pass_fd(connection, DONE(id), ends[1], err);
	if (r == 0 && mailbox_listen(mailbox, ends[0], err) < 0) {
		mailbox_close(mailbox, err);
		close(ends[0]);
	}
	return r;
}

static int open_bell(struct connection *connection, uint64_t id, const Moe__OpenBell *open, struct error *err)
{
	struct mailbox *mailbox;
	int ends[2];

	int r = mailbox_find(connection, open->mailbox, &mailbox, err);
	if (r < 0)
		return r;
	if (mailbox_has_bell(mailbox))
		return error_set(err, -EALREADY, "a mailbox has only one bell");
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) < 0)
		return error_errno(err, "cannot make a bell");
	r = pass_bell(connection, id, mailbox, ends, err);
	if (r < 0)
		close(ends[0]);
	close(ends[1]);
	return r;
}

static int prepare(struct connection *connection, uint64_t id, const Moe__Prepare *asked, struct error *err)
{
	struct call_adapter adapters[MAX_ADAPTER_RANGES];
	Moe__Prepared out = MOE__PREPARED__INIT;
	struct mailbox *mailbox;

	if (!asked->call)
		return error_set(err, -EINVAL, "there is no call to prepare");

	const struct layer_call call = submit_read(connection, asked->call, adapters);
	int r = mailbox_find(connection, asked->mailbox, &mailbox, err);
	if (r == 0)
		r = mailbox_prepare(mailbox, &call, &out.call, err);
	if (r == 0)
		connection_reply(connection, REPLY(id, PREPARED, prepared, &out));
	return r;
}

static int close_mailbox(struct connection *connection, uint64_t id, const Moe__CloseMailbox *asked, struct error *err)
{
	static const struct error closed = { -ECANCELED, "the client has closed the mailbox" };
	struct mailbox *mailbox;

	int r = mailbox_find(connection, asked->mailbox, &mailbox, err);
	if (r < 0)
		return r;
	mailbox_close(mailbox, &closed);
	connection_reply(connection, DONE(id));
	return 0;
}

int mailbox_command(struct connection *connection, const Moe__Command *command, struct error *err)
{
	switch (command->body_case) {
	case MOE__COMMAND__BODY_OPEN_MAILBOX:
		return open_mailbox(connection, command->id, err);
	case MOE__COMMAND__BODY_OPEN_BELL:
		return open_bell(connection, command->id, command->open_bell, err);
	case MOE__COMMAND__BODY_PREPARE:
		return prepare(connection, command->id, command->prepare, err);
	default:
		return close_mailbox(connection, command->id, command->close_mailbox, err);
	}
}
