/* No failure leaves a stream waiting, and the check reports each. */
#include <limits.h>
#include <math.h>
#include <signal.h>
#include <unistd.h>

#include "tests/e2e/stream.h"

/* Only the test of a stopped daemon waits for this. It is long, since setting up has to fit in it too. */
#define SHORT_TIMEOUT_MS 4000

static bool has_nan_output(struct problem *problem)
{
	const uint8_t *y = problem_snapshot(problem) + problem->call.y.offset;
	float value;

	for (size_t i = 0; i < (size_t)problem->spec.rows * HIDDEN; i++) {
		memcpy(&value, y + i * sizeof value, sizeof value);
		if (!isnan(value))
			return false;
	}
	return true;
}

/* ---- A blow to the daemon at each point of a call ---- */

enum point {
	BEFORE_THE_INPUT,
	BEFORE_THE_POST,
	POSTED,
	RUNNING,
	BEFORE_THE_JOIN,
	N_POINTS
};

/* A replay of two calls. It has a hold before each step of the first, so the second always comes after the blow. */
struct victim {
	struct streamer *streamer;
	struct problem *problem;
	atomic_uint *may_copy, *has_copied, *may_post, *has_posted, *may_join;
	volatile uint32_t *y;
};

static struct victim start_victim(struct peer *peer, uint32_t rows)
{
	struct victim victim = { new_streamer(peer), new_problem(peer, .rows = rows) };
	const struct moe_call *call = &victim.problem->call;
	const size_t bytes = sizeof(float) * rows * HIDDEN;
	char *buffer = moe_buffer_data(victim.problem->buffer);
	const void *input = memcpy(pinned_memory(bytes), victim.problem->x, bytes);
	const uint32_t id = prepare_call(victim.streamer, call);
	CUstream stream = victim.streamer->stream;

	victim.y = (void *)(buffer + call->y.offset);
	begin_capture(victim.streamer);
	victim.may_copy = hold_stream(stream);
	assert_cuda(MemcpyHtoDAsync, (CUdeviceptr)buffer + call->x.offset, input, bytes, stream);
	victim.has_copied = mark_stream(stream);
	victim.may_post = hold_stream(stream);
	assert_ok(moe_enqueue(victim.streamer->mailbox, id, stream, &err));
	victim.has_posted = mark_stream(stream);
	victim.may_join = hold_stream(stream);
	assert_ok(moe_join(victim.streamer->mailbox, stream, &err));
	enqueue_and_join(victim.streamer, id);
	assert_cuda(GraphLaunch, end_capture(victim.streamer), stream);
	return victim;
}

static void post(struct victim *victim)
{
	*victim->may_copy = *victim->may_post = 1;
	await_flag(victim->has_posted);
}

static void await_first_row(const struct victim *victim)
{
	while (*victim->y == UINT32_MAX) /* bounded by the test's timeout */
		usleep(100);
}

/* Leaves the daemon paused, with one stream at each point. */
static void line_up(struct victim victims[N_POINTS], int32_t timeout_ms)
{
	const struct moe_connect_options options = { sizeof options, timeout_ms };
	struct peer *peer = new_peer();

	moe_disconnect(peer->client);
	assert_ok(moe_connect(daemon_under_test.socket, &options, &peer->client, &err));
	assert_ok(moe_model_open(peer->client, NULL, &peer->model, &err));
	use_gpu(0);
	for (enum point point = 0; point < N_POINTS; point++)
		victims[point] = start_victim(peer, point != RUNNING ? 1 : strcmp(device, "cpu") == 0 ? 2000 : 12);

	*victims[BEFORE_THE_POST].may_copy = 1;
	await_flag(victims[BEFORE_THE_POST].has_copied);
	post(&victims[BEFORE_THE_JOIN]);
	await_statistic("requests_completed", 1);
	post(&victims[RUNNING]);
	await_first_row(&victims[RUNNING]);
	pause_daemon();
	post(&victims[POSTED]);
}

static void assert_all_drain(struct victim victims[N_POINTS], int code, const char *text)
{
	for (struct victim *victim = victims; victim < victims + N_POINTS; victim++)
		*victim->may_copy = *victim->may_post = *victim->may_join = 1;
	for (struct victim *victim = victims; victim < victims + N_POINTS; victim++) {
		assert_fails(finish_step(victim->streamer), code, text);
		ck_assert(has_nan_output(victim->problem));
	}
}

START_TEST(streams_drain_when_the_daemon_is_killed)
{
	struct victim victims[N_POINTS];

	serve("--max-batch-tokens", "2");
	line_up(victims, MOE_FOREVER);
	kill(daemon_under_test.pid, SIGKILL);
	ck_assert_int_eq(daemon_exit_status(), 128 + SIGKILL);
	assert_all_drain(victims, -ECONNRESET, "lost the daemon");
	assert_fails(moe_enqueue(victims->streamer->mailbox, 1, NULL, &err), -ECONNRESET, "lost the daemon");
}
END_TEST

START_TEST(streams_drain_when_the_daemon_is_stopped)
{
	struct victim victims[N_POINTS];

	serve("--max-batch-tokens", "2");
	line_up(victims, SHORT_TIMEOUT_MS);
	assert_all_drain(victims, -ETIMEDOUT, "no progress");
	resume_daemon();
	await_statistic("requests_in_flight", 0);
	assert_fails(moe_enqueue(victims->streamer->mailbox, 1, NULL, &err), -ETIMEDOUT, "open a new mailbox");
	assert_same_as_socket(new_streamer(victims->streamer->peer), victims->problem);
}
END_TEST

START_TEST(streams_drain_when_the_model_is_replaced)
{
	struct victim victims[N_POINTS];
	char other[PATH_MAX];

	serve("--max-batch-tokens", "2");
	snprintf(other, sizeof other, "%s/other", model_folder);
	synthesize(other, SHAPE_OF_MOST, "--format", "bf16", "99");
	line_up(victims, MOE_FOREVER);
	resume_daemon();
	assert_ok(moe_load(new_operator()->client, SOURCE(basename(model_folder), NULL, other), NULL, &err));
	assert_all_drain(victims, -ESTALE, "open the model again");
	ck_assert_int_eq(moe_error_reason(&err), MOE_REASON_STALE_MODEL);

	struct problem *problem = victims->problem;
	assert_ok(moe_model_open(problem->peer->client, NULL, &problem->call.model, &err));
	assert_same_as_socket(victims->streamer, problem);
}
END_TEST

/* ---- Other failures ---- */

/* The mailbox is closed, or the daemon killed, while the stream waits by memory operations or in a host function. */
START_TEST(a_wait_ends_with_its_mailbox_and_so_do_later_replays)
{
	const bool by_host_function = _i % 2, is_killed = _i / 2;

	serve();
	if (by_host_function)
		setenv("GPUSIM_FAIL", "cuStreamWaitValue64:1:801", 1);
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	struct problem *problem = new_problem(streamer->peer, .rows = 1);
	const uint32_t id = prepare_call(streamer, &problem->call);

	begin_capture(streamer);
	atomic_uint *has_begun = mark_stream(streamer->stream);
	enqueue_and_join(streamer, id);
	CUgraphExec graph = end_capture(streamer);

	pause_daemon();
	assert_cuda(GraphLaunch, graph, streamer->stream);
	await_flag(has_begun);
	ck_assert_int_eq(cu.StreamQuery(streamer->stream), CUDA_ERROR_NOT_READY);
	if (is_killed) {
		kill(daemon_under_test.pid, SIGKILL);
		ck_assert_int_eq(daemon_exit_status(), 128 + SIGKILL);
		assert_fails(finish_step(streamer), -ECONNRESET, "lost the daemon");
		assert_ok(finish_step(streamer)); /* No call has been lost since. */
		assert_cuda(GraphLaunch, graph, streamer->stream);
		assert_fails(finish_step(streamer), -ECONNRESET, "lost the daemon");
	}
	moe_mailbox_close(streamer->mailbox);
	assert_cuda(GraphLaunch, graph, streamer->stream);
	assert_cuda(StreamSynchronize, streamer->stream);
	ck_assert(has_nan_output(problem));
	if (!is_killed)
		resume_daemon();
}
END_TEST

START_TEST(a_bad_expert_id_fails_its_step_and_no_other)
{
	serve();
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	struct problem *bad = new_problem(streamer->peer, .op = MOE_OP_EXPERTS, .rows = 2, .kind = buffer_kind(2));
	struct problem *good = new_problem(streamer->peer, .rows = 2);

	bad->ids[TOP_K + 1] = EXPERTS;
	problem_upload(bad);
	problem_upload(good);
	enqueue_and_join(streamer, prepare_call(streamer, &bad->call));
	enqueue_and_join(streamer, prepare_call(streamer, &good->call));
	assert_fails(finish_step(streamer), -ERANGE, "prepared call 1: ids[1][1] names expert 16");
	ck_assert_int_eq(moe_error_reason(&err), MOE_REASON_BAD_ID);
	problem_check_rows(good, 2);

	bad->ids[TOP_K + 1] = MOE_EXPERT_NONE;
	assert_same_as_socket(streamer, bad);
}
END_TEST

/* An unload returns only once nothing holds the weights. */
START_TEST(a_prepared_call_outlives_a_load_of_the_same_weights_and_holds_none)
{
	serve();
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_operator());
	struct problem *problem = new_problem(streamer->peer, .rows = 2, .kind = buffer_kind(1));
	const uint32_t id = prepare_call(streamer, &problem->call);

	assert_ok(moe_load(streamer->peer->client, SOURCE(basename(model_folder), NULL, model_folder), NULL, &err));
	problem_upload(problem);
	enqueue_and_join(streamer, id);
	assert_ok(finish_step(streamer));
	problem_check_rows(problem, 2);

	assert_ok(moe_unload(streamer->peer->client, SOURCE(basename(model_folder)), NULL, &err));
	enqueue_and_join(streamer, id);
	assert_fails(finish_step(streamer), -ESTALE, "open the model again");
	ck_assert(has_nan_output(problem));
}
END_TEST

START_TEST(a_client_that_never_joins_holds_up_nobody)
{
	serve();
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	const uint32_t id = prepare_call(streamer, &new_problem(streamer->peer, .rows = 1)->call);

	assert_ok(moe_enqueue(streamer->mailbox, id, streamer->stream, &err));
	assert_fails(moe_enqueue(streamer->mailbox, id, streamer->stream, &err), -EBUSY, "call moe_join() first");
	await_statistic("requests_completed", 1);
	assert_daemon_works();
	ck_assert_int_eq(test_daemon_stop(&daemon_under_test), 0);
	daemon_under_test.pid = 0;
	assert_ok(finish_step(streamer)); /* Its one call has run. */
	assert_ok(moe_join(streamer->mailbox, streamer->stream, &err));
	assert_fails(moe_enqueue(streamer->mailbox, id, streamer->stream, &err), -ESHUTDOWN, "shutting down");
}
END_TEST

void add_stream_failure_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "failure");

	tcase_add_test(tests, streams_drain_when_the_daemon_is_killed);
	tcase_add_test(tests, streams_drain_when_the_daemon_is_stopped);
	tcase_add_test(tests, streams_drain_when_the_model_is_replaced);
	tcase_add_loop_test(tests, a_wait_ends_with_its_mailbox_and_so_do_later_replays, 0, 4);
	tcase_add_test(tests, a_bad_expert_id_fails_its_step_and_no_other);
	tcase_add_test(tests, a_prepared_call_outlives_a_load_of_the_same_weights_and_holds_none);
	tcase_add_test(tests, a_client_that_never_joins_holds_up_nobody);
}
