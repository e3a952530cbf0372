/* The commands of direct mode. */
#include <unistd.h>

#include "daemon/net/command.h"
#include "daemon/net/net.h"
#include "proto/build_id.h"

static int open_log(struct connection *connection, uint64_t id, const char *build, struct error *err)
{
	struct lender *lender = net_of(connection)->lender;
	Moe__CallLog out = MOE__CALL_LOG__INIT;
	int fd;

	if (connection->borrower)
		return error_set(err, -EALREADY, "a connection has only one call log");
	if (strcmp(build, MOED_BUILD_ID) != 0)
		return error_set(err, -ENOTSUP,
				 "the client's kernels are of build %.64s, and the daemon's of " MOED_BUILD_ID, build);

	int r = borrower_open(lender, &connection->requester, &connection->borrower, &fd, err);
	if (r < 0)
		return r;
	if (lender->cpu)
		out.kernels = (char *)lender->cpu->backend->kernels;
	r = connection_pass_fd(connection, REPLY(id, CALL_LOG, call_log, &out), fd, err);
	close(fd);
	if (r < 0)
		lend_close(connection);
	return r;
}

static int borrow(struct connection *connection, uint64_t id, const Moe__Borrow *asked, struct error *err)
{
	const struct borrowing wanted = { asked->model, asked->adapter, asked->layer, asked->lease, asked->on_gpu };
	Moe__Image out = MOE__IMAGE__INIT;
	struct lent_image image;

	int r = borrower_borrow(connection->borrower, wanted, &image, err);
	if (r < 0)
		return r;
	out.is_empty = image.fd < 0;
	out.experts_only = image.experts_only;
	if (wanted.on_gpu)
		out.description = (ProtobufCBinaryData){ sizeof image.description, (uint8_t *)&image.description };
	if (!out.is_empty)
		return connection_pass_fd(connection, REPLY(id, IMAGE, image, &out), image.fd, err);
	connection_reply(connection, REPLY(id, IMAGE, image, &out));
	return 0;
}

int lend_command(struct connection *connection, const Moe__Command *command, struct error *err)
{
	const struct lender *lender = net_of(connection)->lender;

	if (!lender->cpu && !lender->gpu)
		return error_set(
			err, -EPERM,
			"the daemon lends no weights; it needs --direct, and layers on a device that this covers");
	if (command->body_case == MOE__COMMAND__BODY_OPEN_LOG)
		return open_log(connection, command->id, command->open_log->build, err);
	if (!connection->borrower)
		return error_set(err, -EINVAL, "the connection has no call log");
	if (command->body_case == MOE__COMMAND__BODY_BORROW)
		return borrow(connection, command->id, command->borrow, err);

	if (command->body_case == MOE__COMMAND__BODY_GIVE_BACK)
		borrower_give_back(connection->borrower, command->give_back->lease);
	else
		borrower_wake(connection->borrower);
	connection_reply(connection, DONE(command->id));
	return 0;
}

void lend_close(struct connection *connection)
{
	borrower_close(connection->borrower);
	connection->borrower = NULL;
}
