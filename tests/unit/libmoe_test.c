/* libmoe against a mock daemon, which answers as moed never would. */
#include <moe.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util.h"
#include "proto/channel.h"
#include "proto/messages.h"
#include "proto/paths.h"
#include "tests/support/suite.h"

#define ASKED 65536
#define RESOURCE_ID 7

static const struct answer {
	uint64_t reported, actual; /* the size in the reply, and that of the memfd */
	const char *refusal;	   /* NULL if libmoe should accept the buffer */
} answers[] = {
	{ ASKED, ASKED },
	{ 2 * ASKED, 2 * ASKED },
	{ ASKED - 1, ASKED, "a buffer of 65535 bytes, but 65536 were asked for" },
	{ 0, 0, "a buffer of 0 bytes, but 65536 were asked for" },
	{ ASKED, 4096, "a buffer of 65536 bytes, but its memory has 4096" },
};

struct mock {
	int listener;
	const struct answer *answer;
	uint64_t released; /* the id of the last resource that the client gave up */
};

static void respond(struct mock *mock, struct channel *channel, const Moe__Command *command)
{
	Moe__Welcome welcome = MOE__WELCOME__INIT;
	Moe__Resource resource = MOE__RESOURCE__INIT;
	struct error err;

	if (command->body_case == MOE__COMMAND__BODY_HELLO) {
		welcome.version = PROTOCOL_VERSION;
		assert_ok(channel_send(channel, &REPLY(command->id, WELCOME, welcome, &welcome)->base, -1, &err));
	} else if (command->body_case == MOE__COMMAND__BODY_ADD_BUFFER) {
		int fd = memfd_create("mock", MFD_CLOEXEC);

		ck_assert_int_eq(ftruncate(fd, (off_t)mock->answer->actual), 0);
		resource.id = RESOURCE_ID;
		resource.size = mock->answer->reported;
		assert_ok(channel_send(channel, &REPLY(command->id, RESOURCE, resource, &resource)->base, fd, &err));
		close(fd);
	} else {
		ck_assert_int_eq(command->body_case, MOE__COMMAND__BODY_RELEASE);
		mock->released = command->release->resource;
		assert_ok(channel_send(channel, &DONE(command->id)->base, -1, &err));
	}
}

/* Serves one client until it hangs up. */
static void *serve(void *context)
{
	struct mock *mock = context;
	struct channel channel;
	struct frame frame;
	struct error err;

	channel_init(&channel, accept(mock->listener, NULL, NULL), COMMAND_MAX_SIZE);
	while (poll(&(struct pollfd){ channel.socket, POLLIN }, 1, -1) > 0 && channel_receive(&channel, &err) >= 0) {
		while (channel_next(&channel, &frame, &err) > 0) {
			Moe__Command *command = moe__command__unpack(NULL, frame.size, frame.data);

			respond(mock, &channel, command);
			moe__command__free_unpacked(command, NULL);
		}
	}
	channel_close(&channel);
	return NULL;
}

START_TEST(a_buffer_must_be_as_large_as_was_asked)
{
	struct mock mock = { socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), &answers[_i] };
	char folder[] = "/tmp/moed-mock-XXXXXX";
	struct sockaddr_un address = { AF_UNIX };
	struct moe_client *client;
	struct moe_buffer *buffer;
	struct moe_error err;
	pthread_t thread;

	ck_assert_ptr_nonnull(mkdtemp(folder));
	snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
	ck_assert_int_eq(bind(mock.listener, (struct sockaddr *)&address, sizeof address), 0);
	ck_assert_int_eq(listen(mock.listener, 1), 0);
	ck_assert_int_eq(pthread_create(&thread, NULL, serve, &mock), 0);
	assert_ok(moe_connect(address.sun_path, NULL, &client, &err));
	unlink(address.sun_path);
	rmdir(folder);

	if (mock.answer->refusal) {
		assert_fails(moe_buffer_create(client, MOE_BUFFER_HOST, ASKED, &buffer, &err), -EPROTO,
			     mock.answer->refusal);
	} else {
		assert_ok(moe_buffer_create(client, MOE_BUFFER_HOST, ASKED, &buffer, &err));
		ck_assert_uint_eq(moe_buffer_size(buffer), ASKED);
		assert_ok(moe_buffer_write(buffer, ASKED - 1, "x", 1, &err));
		assert_ok(moe_buffer_release(buffer, &err));
	}
	moe_disconnect(client);
	pthread_join(thread, NULL);
	close(mock.listener);
	ck_assert_uint_eq(mock.released, RESOURCE_ID);
}
END_TEST

START_TEST(the_header_names_the_sockets_that_the_daemon_uses)
{
	ck_assert_str_eq(MOE_DEFAULT_SOCKET, DEFAULT_SOCKET);
	ck_assert_str_eq(MOE_DEFAULT_ADMIN_SOCKET, DEFAULT_ADMIN_SOCKET);
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("libmoe");
	TCase *tests = tcase_create("mock");

	tcase_add_loop_test(tests, a_buffer_must_be_as_large_as_was_asked, 0, ARRAY_SIZE(answers));
	tcase_add_test(tests, the_header_names_the_sockets_that_the_daemon_uses);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
