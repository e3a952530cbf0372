#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "proto/channel.h"
#include "proto/moe.pb-c.h"
#include "tests/support/suite.h"

static struct channel sender, receiver;
static struct frame frame;
static struct error err;

static void set_up(void)
{
	int pair[2];

	ck_assert_int_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
	channel_init(&sender, pair[0], REPLY_MAX_SIZE);
	channel_init(&receiver, pair[1], REPLY_MAX_SIZE);
}

static void tear_down(void)
{
	channel_close(&sender);
	channel_close(&receiver);
}

START_TEST(a_frame_may_come_byte_by_byte)
{
	static const uint8_t bytes[] = { 3, 0, 0, 0, 0, 0, 0, 0, 'a', 'b', 'c' };

	for (size_t i = 0; i < sizeof bytes; i++) {
		ck_assert_int_eq(channel_next(&receiver, &frame, &err), 0);
		ck_assert_int_eq(write(sender.socket, &bytes[i], 1), 1);
		ck_assert_int_eq(channel_receive(&receiver, &err), 1);
	}
	ck_assert_int_eq(channel_next(&receiver, &frame, &err), 1);
	ck_assert(frame.size == 3 && frame.fd == -1);
	ck_assert_mem_eq(frame.data, "abc", 3);
}
END_TEST

/* Far more than the socket holds. Every third frame carries a file as long as its text. */
START_TEST(descriptors_stay_with_their_frames_through_a_backlog)
{
	enum {
		N = 60,
		STEP = 1000
	};
	static char text[N * STEP + 1];
	Moe__Document document = MOE__DOCUMENT__INIT;

	document.json = text;
	for (size_t i = 0; i < N; i++) {
		int fd = i % 3 ? -1 : memfd_create("test", 0);

		memset(text, 'x', i * STEP);
		ck_assert(fd < 0 || ftruncate(fd, (off_t)(i * STEP)) == 0);
		assert_ok(channel_send(&sender, &document.base, fd, &err));
		close(fd);
	}
	ck_assert(sender.unsent > 0 && sender.unsent_memory > sender.unsent);

	for (size_t i = 0; i < N; i++) {
		int r;

		while ((r = channel_next(&receiver, &frame, &err)) == 0) {
			assert_ok(channel_flush(&sender, &err));
			assert_ok(channel_receive(&receiver, &err));
		}
		assert_ok(r);

		Moe__Document *got = moe__document__unpack(NULL, frame.size, frame.data);
		ck_assert_uint_eq(strlen(got->json), i * STEP);
		moe__document__free_unpacked(got, NULL);
		ck_assert_int_eq(lseek(frame.fd, 0, SEEK_END), i % 3 ? -1 : (off_t)(i * STEP));
		close(frame.fd);
	}
	ck_assert(sender.unsent == 0 && sender.unsent_memory == 0);
}
END_TEST

START_TEST(a_closed_peer_is_an_error_and_no_signal)
{
	Moe__Done done = MOE__DONE__INIT;

	channel_close(&receiver);
	assert_fails(channel_send(&sender, &done.base, -1, &err), -ECONNRESET, "closed");
	assert_fails(channel_receive(&sender, &err), -ECONNRESET, "closed");
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("channel");
	TCase *tests = tcase_create("framing");

	tcase_set_timeout(tests, 60);
	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_test(tests, a_frame_may_come_byte_by_byte);
	tcase_add_test(tests, descriptors_stay_with_their_frames_through_a_backlog);
	tcase_add_test(tests, a_closed_peer_is_an_error_and_no_signal);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
