/* The mailbox alone, with threads in place of CUDA streams. */
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/e2e/problem.h"
#include "tests/e2e/wire_mailbox.h"

/* A mailbox with one prepared call, and the bits that the socket gives for that call. */
struct caller {
	struct wire_mailbox mailbox;
	struct mailbox_page *page;
	struct wire_layer_call call;
	uint32_t id;
	const float *expected;
};

static struct caller *new_caller(unsigned seed)
{
	struct caller *caller = scratch(sizeof *caller);
	struct wire_layer_call *call = &caller->call;

	*call = wire_layer_call(1 + seed % 3, seed);
	assert_ok(wire_call(COMMAND(SUBMIT, submit, call->submit)));
	caller->expected = memcpy(scratch(call->bytes), call->y, call->bytes);
	assert_ok(wire_mailbox_open(&caller->mailbox));
	assert_ok(wire_prepare(&caller->mailbox, call->submit, &caller->id));
	caller->page = caller->mailbox.watch.page;
	return caller;
}

static bool gets_right_bits(struct caller *caller)
{
	memset(caller->call.y, 0xff, caller->call.bytes);
	wire_post(&caller->mailbox, caller->id);
	return wire_join(&caller->mailbox, NULL) == 0 &&
	       memcmp(caller->call.y, caller->expected, caller->call.bytes) == 0;
}

static void start_watch(struct caller *caller, uint32_t timeout_ms)
{
	caller->mailbox.watch.timeout_ms = timeout_ms;
	assert_ok(mailbox_watch_start(&caller->mailbox.watch, (struct error *)&err));
}

static void await_death(const struct caller *caller)
{
	while (!caller->page->dead) /* bounded by the test's timeout */
		usleep(100);
}

/* Returns a caller whose call needs a million batches of two rows, once the first rows are done. */
static struct caller *start_endless_call(void)
{
	struct caller *caller = new_caller(0);
	const uint32_t rows = 1 << 21;
	Moe__Submit *submit = wire_submission(2 * rows);
	Moe__Tensor y = *submit->x;

	y.offset = sizeof(float) * rows * HIDDEN;
	submit->y = &y;
	submit->rows = rows;
	assert_ok(wire_prepare(&caller->mailbox, submit, &caller->id));
	wire_post(&caller->mailbox, caller->id);
	while (!caller->page->progress)
		usleep(100);
	return caller;
}

enum {
	N_THREADS = 4,
	CALLS_EACH = 300
};

/* Some pauses are long enough for the daemon to fall asleep, and some end just as it does. */
static void *call_often(void *caller)
{
	for (unsigned i = 0; i < CALLS_EACH; i++) {
		if (!gets_right_bits(caller))
			return caller;
		if (i % 10 == 0)
			usleep(4500 + 4 * i);
	}
	return NULL;
}

START_TEST(threads_get_the_bits_of_the_socket)
{
	struct caller *callers[N_THREADS];
	pthread_t threads[N_THREADS];
	void *failed;

	serve();
	wire_open();
	for (unsigned i = 0; i < N_THREADS; i++)
		start_watch(callers[i] = new_caller(i), UINT32_MAX);
	for (unsigned i = 0; i < N_THREADS; i++)
		ck_assert_int_eq(pthread_create(&threads[i], NULL, call_often, callers[i]), 0);
	for (unsigned i = 0; i < N_THREADS; i++) {
		pthread_join(threads[i], &failed);
		ck_assert_ptr_null(failed);
		ck_assert_uint_eq(callers[i]->page->progress, CALLS_EACH);
		mailbox_watch_stop(&callers[i]->mailbox.watch);
	}
	ck_assert_double_eq(statistic("requests_completed"), N_THREADS * (CALLS_EACH + 1));
}
END_TEST

START_TEST(the_watch_rings_for_a_call_that_a_sleeping_daemon_has_missed)
{
	serve();
	wire_open();
	struct caller *caller = new_caller(0);

	ck_assert(gets_right_bits(caller));
	while (!caller->page->asleep)
		usleep(1000);
	mailbox_page_post(caller->page, caller->id);
	assert_daemon_works();
	ck_assert(!caller->page->done);

	start_watch(caller, UINT32_MAX);
	assert_ok(wire_join(&caller->mailbox, &err));

	/* It does so too once its ticks have grown longer. */
	while (!caller->mailbox.watch.is_dozing || !caller->page->asleep)
		usleep(1000);
	mailbox_page_post(caller->page, caller->id);
	assert_ok(wire_join(&caller->mailbox, &err));
	mailbox_watch_stop(&caller->mailbox.watch);
}
END_TEST

START_TEST(the_watch_releases_the_wait_for_a_killed_daemon)
{
	serve("--max-batch-tokens", "2");
	wire_open();
	struct caller *caller = start_endless_call();

	start_watch(caller, UINT32_MAX);
	kill(daemon_under_test.pid, SIGKILL);
	assert_fails(wire_join(&caller->mailbox, &err), -ECONNRESET, "lost the daemon");
	mailbox_watch_stop(&caller->mailbox.watch);
	ck_assert_int_eq(daemon_exit_status(), 128 + SIGKILL);
}
END_TEST

START_TEST(a_call_that_has_timed_out_is_withdrawn_when_the_daemon_comes_back)
{
	serve("--max-batch-tokens", "2");
	wire_open();
	struct caller *caller = start_endless_call();

	pause_daemon();
	start_watch(caller, 20);
	assert_fails(wire_join(&caller->mailbox, &err), -ETIMEDOUT, "no progress on a call for 20 ms");
	resume_daemon();
	await_statistic("requests_failed", 1);
	ck_assert_double_eq(statistic("requests_in_flight"), 0);
	assert_fails(wire_join(&caller->mailbox, &err), -ETIMEDOUT, "no progress");
	mailbox_watch_stop(&caller->mailbox.watch);
}
END_TEST

START_TEST(a_stopping_daemon_says_why_the_mailbox_is_dead)
{
	serve("--max-batch-tokens", "2", "--drain-timeout-ms", "20");
	wire_open();
	struct caller *idle = new_caller(0), *busy = start_endless_call();

	kill(daemon_under_test.pid, SIGTERM);
	assert_fails(wire_join(&busy->mailbox, &err), -ESHUTDOWN, "shutting down");
	ck_assert_int_eq(daemon_exit_status(), 0);
	assert_fails(wire_join(&idle->mailbox, &err), -ESHUTDOWN, "shutting down");
	ck_assert(busy->page->dead);
}
END_TEST

START_TEST(a_check_gives_the_first_failure_since_the_last)
{
	Moe__Release release = MOE__RELEASE__INIT;
	uint32_t lost[2];

	serve();
	wire_open();
	struct caller *caller = new_caller(0);
	Moe__Submit *submit = wire_layer_call(1, 0).submit;

	for (size_t i = 0; i < ARRAY_SIZE(lost); i++)
		assert_ok(wire_prepare(&caller->mailbox, submit, &lost[i]));
	release.resource = submit->x->buffer;
	assert_ok(wire_call(COMMAND(RELEASE, release, &release)));

	const uint32_t step[] = { caller->id, lost[0], lost[1], caller->id };
	for (size_t i = 0; i < ARRAY_SIZE(step); i++) {
		wire_post(&caller->mailbox, step[i]);
		while (!caller->page->done)
			usleep(50);
	}
	assert_fails(wire_join(&caller->mailbox, &err), -ENOENT, "prepared call 2: x: this connection has no buffer");
	ck_assert_int_eq(moe_error_reason(&err), MOE_REASON_NO_RESOURCE);
	ck_assert(gets_right_bits(caller));
	wire_post(&caller->mailbox, lost[1]);
	assert_fails(wire_join(&caller->mailbox, &err), -ENOENT, "prepared call 3");
}
END_TEST

START_TEST(an_unknown_id_kills_only_its_mailbox)
{
	serve();
	wire_open();
	struct caller *bad = new_caller(0), *good = new_caller(1);

	wire_post(&bad->mailbox, _i ? UINT32_MAX : bad->id + 1);
	assert_fails(wire_join(&bad->mailbox, &err), -EPROTO, "the mailbox has 1 prepared calls");
	assert_fails(wire_prepare(&bad->mailbox, bad->call.submit, &bad->id), -ENOENT, "no mailbox");
	ck_assert(gets_right_bits(good));
}
END_TEST

/* The cancellation is only a way to end the first call. */
START_TEST(a_second_call_in_flight_kills_the_mailbox)
{
	Moe__Cancel cancel = MOE__CANCEL__INIT;

	serve("--max-batch-tokens", "2");
	wire_open();
	struct caller *caller = start_endless_call();

	wire_post(&caller->mailbox, caller->id);
	cancel.command = caller->mailbox.id;
	assert_ok(wire_call(COMMAND(CANCEL, cancel, &cancel)));
	assert_fails(wire_join(&caller->mailbox, &err), -EBUSY, "each need their own mailbox");
}
END_TEST

static void close_by_command(struct caller *caller)
{
	Moe__CloseMailbox command = MOE__CLOSE_MAILBOX__INIT;

	command.mailbox = caller->mailbox.id;
	assert_ok(wire_call(COMMAND(CLOSE_MAILBOX, close_mailbox, &command)));
	assert_fails(wire_call(COMMAND(CLOSE_MAILBOX, close_mailbox, &command)), -ENOENT, "no mailbox");
}

static void hang_up_the_bell(struct caller *caller)
{
	shutdown(caller->mailbox.watch.bell, SHUT_RDWR);
}

static void send_a_descriptor_through_the_bell(struct caller *caller)
{
	const int connection = wire.socket;

	wire.socket = caller->mailbox.watch.bell;
	wire_send_bytes("", 1, 1);
	wire.socket = connection;
}

static void leave(struct caller *caller)
{
	channel_close(&wire);
}

static void (*const endings[])(struct caller *) = { close_by_command, hang_up_the_bell,
						    send_a_descriptor_through_the_bell, leave };

START_TEST(the_end_of_a_mailbox_withdraws_its_call)
{
	serve("--max-batch-tokens", "2");
	wire_open();
	struct caller *caller = start_endless_call();

	endings[_i](caller);
	await_death(caller);
	await_statistic("requests_failed", 1);
	ck_assert_double_eq(statistic("requests_in_flight"), 0);
	assert_daemon_works();
}
END_TEST

/* Half of the noise has a valid id, so that calls run while the rest of the page is wrong. */
START_TEST(noise_in_the_page_harms_nobody_else)
{
	Moe__CloseMailbox command = MOE__CLOSE_MAILBOX__INIT;
	unsigned seed = 1;

	serve();
	struct problem *other = new_problem(new_peer(), .rows = 3);
	wire_open();
	struct caller *good = new_caller(1);

	for (unsigned round = 0; round < 20; round++) {
		struct caller *bad = new_caller(round);
		volatile uint32_t *words = (void *)bad->page;

		for (unsigned burst = 0; burst < 5; burst++) {
			for (size_t i = 1; i < MAILBOX_BYTES / sizeof *words; i++)
				words[i] = (uint32_t)rand_r(&seed);
			bad->page->request = round % 2 ? bad->id : (uint32_t)rand_r(&seed);
			send(bad->mailbox.watch.bell, (void *)words, MAILBOX_BYTES, MSG_NOSIGNAL);
			ck_assert(gets_right_bits(good));
		}
		problem_solve(other);
		command.mailbox = bad->mailbox.id;
		wire_call(COMMAND(CLOSE_MAILBOX, close_mailbox, &command));
	}
}
END_TEST

START_TEST(bad_commands_are_refused)
{
	Moe__OpenBell bell = MOE__OPEN_BELL__INIT;
	uint32_t id;

	serve();
	wire_open();
	struct caller *caller = new_caller(1);
	Moe__Submit *submit = caller->call.submit;

	assert_fails(wire_call(COMMAND(OPEN_BELL, open_bell, &bell)), -ENOENT, "no mailbox 0");
	bell.mailbox = caller->mailbox.id;
	assert_fails(wire_call(COMMAND(OPEN_BELL, open_bell, &bell)), -EALREADY, "only one bell");
	assert_fails(wire_prepare(&caller->mailbox, NULL, &id), -EINVAL, "no call");

	submit->y->offset -= sizeof(float);
	assert_fails(wire_prepare(&caller->mailbox, submit, &id), -EINVAL, "y overlaps x");
	submit->y->offset += 2 * sizeof(float);
	assert_fails(wire_prepare(&caller->mailbox, submit, &id), -ERANGE, "do not fit");
	submit->report = true;
	assert_fails(wire_prepare(&caller->mailbox, submit, &id), -EINVAL, "routing report");
	submit->ready_event = 1;
	assert_fails(wire_prepare(&caller->mailbox, submit, &id), -EINVAL, "no event");
	ck_assert(gets_right_bits(caller));
}
END_TEST

START_TEST(mailboxes_and_their_calls_have_limits)
{
	struct wire_mailbox further;
	uint32_t id;

	serve();
	wire_open();
	struct caller *caller = new_caller(0);

	while (caller->id < MAILBOX_MAX_CALLS)
		if (wire_prepare(&caller->mailbox, caller->call.submit, &caller->id) < 0)
			ck_abort_msg("%s", err.message);
	assert_fails(wire_prepare(&caller->mailbox, caller->call.submit, &id), -ENOSPC, "may have 16384 prepared");
	ck_assert(gets_right_bits(caller));

	for (int i = 1; i < 16; i++)
		assert_ok(wire_mailbox_open(&further));
	assert_fails(wire_mailbox_open(&further), -ENOSPC, "may have 16 mailboxes");
	close_by_command(caller);
	assert_ok(wire_mailbox_open(&further));
}
END_TEST

void add_mailbox_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "mailbox");

	tcase_add_test(tests, threads_get_the_bits_of_the_socket);
	tcase_add_test(tests, the_watch_rings_for_a_call_that_a_sleeping_daemon_has_missed);
	tcase_add_test(tests, the_watch_releases_the_wait_for_a_killed_daemon);
	tcase_add_test(tests, a_call_that_has_timed_out_is_withdrawn_when_the_daemon_comes_back);
	tcase_add_test(tests, a_stopping_daemon_says_why_the_mailbox_is_dead);
	tcase_add_test(tests, a_check_gives_the_first_failure_since_the_last);
	tcase_add_loop_test(tests, an_unknown_id_kills_only_its_mailbox, 0, 2);
	tcase_add_test(tests, a_second_call_in_flight_kills_the_mailbox);
	tcase_add_loop_test(tests, the_end_of_a_mailbox_withdraws_its_call, 0, ARRAY_SIZE(endings));
	tcase_add_test(tests, noise_in_the_page_harms_nobody_else);
	tcase_add_test(tests, bad_commands_are_refused);
	tcase_add_test(tests, mailboxes_and_their_calls_have_limits);
}
