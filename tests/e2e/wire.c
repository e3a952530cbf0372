#include "tests/e2e/wire.h"

#include <poll.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#define MAX_FDS 100

struct channel wire = { .socket = -1 };
int wire_fd = -1;

static Moe__Reply *reply;
static uint64_t last_id;

static void connect_to(const char *path)
{
	struct sockaddr_un address;
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);

	assert_ok(socket_address(path, &address, (struct error *)&err));
	ck_assert_int_eq(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
	channel_close(&wire);
	channel_init(&wire, fd, REPLY_MAX_SIZE);
}

void wire_connect(void)
{
	connect_to(daemon_under_test.socket);
}

const Moe__Welcome *wire_open(void)
{
	return wire_open_at(daemon_under_test.socket);
}

const Moe__Welcome *wire_open_at(const char *path)
{
	Moe__Hello hello = MOE__HELLO__INIT;

	hello.min_version = PROTOCOL_VERSION;
	hello.max_version = PROTOCOL_VERSION + 1;
	hello.features = UINT64_MAX;
	connect_to(path);
	assert_ok(wire_call(COMMAND(HELLO, hello, &hello)));
	return reply->welcome;
}

void wire_send_bytes(const void *bytes, size_t size, size_t n_fds)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(MAX_FDS * sizeof(int))] = { 0 };
	struct iovec data = { (void *)bytes, size };
	struct msghdr message = { .msg_iov = &data, .msg_iovlen = 1 };

	if (n_fds) {
		const struct cmsghdr header = { CMSG_LEN(n_fds * sizeof(int)), SOL_SOCKET, SCM_RIGHTS };

		memcpy(control, &header, sizeof header);
		for (size_t i = 0; i < n_fds; i++)
			memcpy(control + CMSG_LEN(i * sizeof(int)), &(int){ STDERR_FILENO }, sizeof(int));
		message.msg_control = control;
		message.msg_controllen = CMSG_SPACE(n_fds * sizeof(int));
	}
	ck_assert_int_eq(sendmsg(wire.socket, &message, MSG_NOSIGNAL), (ssize_t)size);
}

uint64_t wire_send(Moe__Command *command)
{
	return wire_send_with_fd(command, -1);
}

uint64_t wire_send_with_fd(Moe__Command *command, int fd)
{
	command->id = ++last_id;
	if (channel_send(&wire, &command->base, fd, (struct error *)&err) < 0)
		ck_abort_msg("%s", err.message);
	return last_id;
}

const Moe__Reply *wire_reply(void)
{
	struct frame frame;

	if (reply)
		moe__reply__free_unpacked(reply, NULL);
	reply = NULL;
	while (channel_next(&wire, &frame, NULL) != 1) {
		poll(&(struct pollfd){ wire.socket, wire.unsent ? POLLIN | POLLOUT : POLLIN }, 1, -1);
		channel_flush(&wire, NULL);
		if (channel_receive(&wire, NULL) < 0)
			return NULL;
	}
	if (wire_fd >= 0)
		close(wire_fd);
	wire_fd = frame.fd;
	return reply = moe__reply__unpack(NULL, frame.size, frame.data);
}

int wire_result(void)
{
	if (!wire_reply())
		ck_abort_msg("the daemon hung up");
	if (reply->body_case != MOE__REPLY__BODY_ERROR)
		return 0;
	snprintf(err.message, sizeof err.message, "%s", reply->error->message);
	error_set_reason((struct error *)&err, (enum reason)reply->error->reason);
	return -(int)reply->error->code;
}

int wire_call(Moe__Command *command)
{
	uint64_t id = wire_send(command);
	int r = wire_result();

	ck_assert_uint_eq(reply->id, id);
	return r;
}

Moe__Submit *wire_submission(uint32_t rows)
{
	Moe__OpenModel open = MOE__OPEN_MODEL__INIT;
	Moe__NewMemfd memfd = MOE__NEW_MEMFD__INIT;
	Moe__Submit *submit = scratch(sizeof *submit);

	moe__submit__init(submit);
	moe__tensor__init(submit->x = submit->y = scratch(sizeof *submit->x));
	submit->op = MOE__OP__OP_LAYER;
	submit->rows = rows;
	submit->x->dtype = MOE__DTYPE__DTYPE_F32;

	assert_ok(wire_call(COMMAND(OPEN_MODEL, open_model, &open)));
	submit->model = reply->model->handle;
	memfd.size = sizeof(float) * rows * HIDDEN;
	assert_ok(wire_call(ADD_BUFFER(NEW_MEMFD, new_memfd, &memfd)));
	submit->x->buffer = reply->resource->id;
	return submit;
}
