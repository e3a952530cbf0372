/* Streams that run the daemon's kernels themselves, on the daemon's weights. */
#include <json-c/json.h>
#include <limits.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/e2e/stream.h"

#define NAME basename(model_folder)
#define DIRECT "--direct", "all"

static uint32_t prepare_direct(struct streamer *streamer, const struct problem *problem)
{
	const uint32_t id = prepare_call(streamer, &problem->call);

	assert_ok(moe_direct_check_call(streamer->mailbox, id, &err));
	return id;
}

/* A graph of one direct call, and what the daemon makes of the same call. */
struct replay {
	struct streamer *streamer;
	struct problem *problem;
	uint32_t id;
	CUgraphExec graph;
	const uint8_t *expected;
};

static struct replay new_replay(struct streamer *streamer, struct problem *problem)
{
	struct replay replay = { streamer, problem, prepare_direct(streamer, problem) };

	problem_upload(problem);
	assert_ok(moe_run(problem->peer->client, &problem->call, &err));
	replay.expected = problem_snapshot(problem);
	begin_capture(streamer);
	enqueue_and_join(streamer, replay.id);
	replay.graph = end_capture(streamer);
	return replay;
}

/* Expects the daemon's bits, and returns what the check does. */
static int run_replay(const struct replay *replay)
{
	problem_upload(replay->problem);
	assert_cuda(GraphLaunch, replay->graph, replay->streamer->stream);
	assert_cuda(StreamSynchronize, replay->streamer->stream);
	ck_assert_mem_eq(problem_snapshot(replay->problem), replay->expected, replay->problem->size);
	return finish_step(replay->streamer);
}

/* ---- Results ---- */

/* The second time, the launches are chained. The calls of 5 rows take two batches. */
START_TEST(every_operation_gives_the_daemons_bits)
{
	setenv("GPUSIM_HOPPER", _i ? "1" : "0", 1);
	serve_shape(SHAPE_OF_MOST, _i ? "bf16" : "int4", DIRECT, "--max-batch-tokens", "4", "--tactic",
		    _i ? "mma-pdl" : "mma-sync");
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());

	ck_assert(moe_daemon_features(streamer->peer->client) & MOE_FEATURE_DIRECT_GPU);
	assert_ok(moe_direct_check(streamer->peer->client, &err));
	for (enum moe_op op = MOE_OP_EXPERTS; op <= MOE_OP_ROUTE; op++) {
		struct problem *padded = new_problem(streamer->peer, op, buffer_kind((int)op), .layer = 1, .rows = 5,
						     .x = MOE_BF16, .ids = MOE_I64, .padding = 3);
		struct problem *dense = new_problem(streamer->peer, op, .rows = 3);
		const struct replay replay = new_replay(streamer, padded);

		assert_launch_same_as_socket(streamer, dense, prepare_direct(streamer, dense), 2);
		assert_ok(run_replay(&replay));
	}
	ck_assert_double_eq(statistic("requests_direct"), 6);
}
END_TEST

/* There are more ranges than a kernel's parameter has segments. The other call, which needs more scratch memory, comes
 * between the capture and the replay. */
START_TEST(a_graph_keeps_its_adapters_and_its_scratch_memory)
{
	struct moe_adapter_range ranges[10];
	struct moe_adapter *adapters[2];

	serve_with(SHAPE_OF_MOST, "bf16", 2, (const char *[]){ DIRECT, NULL });
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	struct problem *mixed = new_problem(streamer->peer, .rows = 12),
		       *other = new_problem(streamer->peer, .rows = 40);

	assert_ok(moe_adapter_open(streamer->peer->model, "0", &adapters[0], &err));
	assert_ok(moe_adapter_open(streamer->peer->model, "1", &adapters[1], &err));
	for (uint32_t i = 0; i < ARRAY_SIZE(ranges); i++)
		ranges[i] = (struct moe_adapter_range){ adapters[i % 2], i + 1, 1 };
	mixed->call.adapter_ranges = ranges;
	mixed->call.n_adapter_ranges = ARRAY_SIZE(ranges);
	other->call.adapter = adapters[1];

	const struct replay replay = new_replay(streamer, mixed);
	assert_launch_same_as_socket(streamer, other, prepare_direct(streamer, other), 3);
	assert_launch_same_as_socket(streamer, mixed, replay.id, 3);
	moe_adapter_close(adapters[0]);
	assert_ok(run_replay(&replay));
}
END_TEST

START_TEST(a_bad_id_in_any_replay_fails_one_check)
{
	serve(DIRECT);
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	struct problem *problem = new_problem(streamer->peer, MOE_OP_EXPERTS, .rows = 3);
	const struct replay replay = new_replay(streamer, problem);
	const int64_t good = problem->ids[TOP_K + 1];

	for (int64_t bad = EXPERTS; bad < EXPERTS + 2; bad++) {
		problem->ids[TOP_K + 1] = bad;
		problem_upload(problem);
		assert_cuda(GraphLaunch, replay.graph, streamer->stream);
		assert_cuda(StreamSynchronize, streamer->stream);
	}
	problem->ids[TOP_K + 1] = good;
	assert_fails(run_replay(&replay), -ERANGE, "prepared call 1: ids[1][1] names expert 16");
	ck_assert_int_eq(moe_error_reason(&err), MOE_REASON_BAD_ID);
	assert_ok(run_replay(&replay));
	ck_assert_double_eq(statistic("requests_direct"), 2);
}
END_TEST

static struct json_object *layer_statistics(struct json_object *root)
{
	struct json_object *layer;

	ck_assert_int_eq(json_pointer_get(root, "/models/0/layers/0", &layer), 0);
	return layer;
}

/* The 33 rows are two chunks of health. */
START_TEST(replays_count_as_the_daemons_own_batches_do)
{
	serve(DIRECT);
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	const struct replay replay = new_replay(streamer, new_problem(streamer->peer, MOE_OP_LAYER, .rows = 33));
	struct json_object *before = query(streamer->peer->client, MOE_TOPIC_STATS);

	assert_cuda(GraphLaunch, replay.graph, streamer->stream);
	assert_cuda(StreamSynchronize, streamer->stream);
	assert_ok(run_replay(&replay));
	ck_assert_double_eq(statistic("requests_direct"), 2);
	ck_assert_double_eq(statistic("tokens"), 3 * 33);

	struct json_object *after = query(streamer->peer->client, MOE_TOPIC_STATS);
	struct json_object *once = layer_statistics(before), *thrice = layer_statistics(after);
	for (size_t e = 0; e < EXPERTS; e++)
		ck_assert_int_eq(json_object_get_int(
					 json_object_array_get_idx(json_object_object_get(thrice, "expert_counts"), e)),
				 INTMAX_C(3) * json_object_get_int(json_object_array_get_idx(
						       json_object_object_get(once, "expert_counts"), e)));
	for (const char *const *key = (const char *[]){ "load_balance_loss", "z_loss", NULL }; *key; key++) {
		const double wanted = json_object_get_double(json_object_object_get(once, *key));

		ck_assert_double_gt(wanted, 0);
		ck_assert_double_eq_tol(json_object_get_double(json_object_object_get(thrice, *key)), wanted,
					1e-5 * wanted);
	}
	json_object_put(before);
	json_object_put(after);
}
END_TEST

/* ---- Calls that go through the daemon ---- */

static void assert_is_posted(struct streamer *streamer, struct problem *problem, const char *why)
{
	const uint32_t id = prepare_call(streamer, &problem->call);

	ck_assert_int_lt(moe_direct_check_call(streamer->mailbox, id, &err), 0);
	ck_assert_msg(strstr(err.message, why), "the reason is: %s", err.message);
	assert_launch_same_as_socket(streamer, problem, id, 1);
	ck_assert_double_eq(statistic("requests_direct"), 0);
}

START_TEST(some_calls_are_never_direct)
{
	const struct moe_direct_options never = { sizeof never, MOE_DIRECT_NEVER };

	placement = "1=cpu";
	serve(DIRECT);
	setenv("GPUSIM_DEVICES", "2", 1);
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	struct problem *problem = new_problem(streamer->peer, .rows = 1);
	const struct moe_direct_options usual = { sizeof usual };

	problem->call.priority = MOE_PRIORITY_HIGH;
	assert_is_posted(streamer, problem, "priority");
	problem->call.priority = MOE_PRIORITY_NORMAL;
	assert_is_posted(streamer, new_problem(streamer->peer, .kind = MOE_BUFFER_CUDA_VMM, .layer = 1, .rows = 1),
			 "layer 1 is on cpu");
	assert_ok(moe_direct_configure(streamer->peer->client, &never, &err));
	assert_is_posted(streamer, problem, "policy");
	assert_ok(moe_direct_configure(streamer->peer->client, &usual, &err));
	use_gpu(1);
	assert_is_posted(new_streamer(streamer->peer), new_problem(streamer->peer, .rows = 1), "another GPU");
}
END_TEST

static const struct {
	bool is_in_daemon;
	const char *name, *value, *why;
} flaws[] = {
	{ true, "GPUSIM_FAIL", "cuMemExportToShareableHandle:1:801", "--direct all" },
	{ false, "GPUSIM_FAIL", "cuMemImportFromShareableHandle:1:801", "cuMemImportFromShareableHandle" },
	{ false, "GPUSIM_FAIL", "cuStreamWaitEvent:3:900", "cannot run the tactic mma-sync" },
	{ false, "GPUSIM_BREAK", "moe_report:idle", "does not reach host memory" },
};

START_TEST(a_driver_that_will_not_do_leaves_the_calls_to_the_daemon)
{
	if (flaws[_i].is_in_daemon)
		setenv(flaws[_i].name, flaws[_i].value, 1);
	serve(DIRECT);
	setenv(flaws[_i].name, flaws[_i].value, 1);
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());

	assert_is_posted(streamer, new_problem(streamer->peer, .rows = 1), flaws[_i].why);
}
END_TEST

START_TEST(direct_cpu_lends_nothing_on_a_gpu)
{
	serve("--direct", "cpu");
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());

	assert_is_posted(streamer, new_problem(streamer->peer, .rows = 1), "--direct all");
}
END_TEST

/* ---- Revocation ---- */

static void await_nothing_lent(struct peer *peer)
{
	while (memory_for(peer, "lent")) /* bounded by the test's timeout */
		usleep(1000);
}

START_TEST(weights_that_no_graph_names_are_let_go)
{
	serve(DIRECT);
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_operator());
	struct problem *problem = new_problem(streamer->peer, .rows = 1);
	const uint32_t id = prepare_direct(streamer, problem);

	/* The call is still queued when the same weights are loaded again, and the next one moves on to those. */
	atomic_uint *may_run = hold_stream(streamer->stream);
	enqueue_and_join(streamer, id);
	assert_ok(moe_load(streamer->peer->client, SOURCE(NAME, NULL, model_folder), NULL, &err));
	ck_assert_uint_eq(memory_for(streamer->peer, "lent"), moe_model_layer(problem->call.model, 0)->weight_bytes);
	*may_run = 1;
	assert_ok(moe_mailbox_check(streamer->mailbox, &err));
	await_nothing_lent(streamer->peer);
	assert_launch_same_as_socket(streamer, problem, id, 1);
	ck_assert_double_eq(statistic("requests_direct"), 2);

	assert_ok(moe_unload(streamer->peer->client, SOURCE(NAME), NULL, &err));
	enqueue_and_join(streamer, id);
	assert_fails(finish_step(streamer), -ESTALE, "open the model again");
	await_nothing_lent(streamer->peer);
}
END_TEST

START_TEST(a_graph_holds_its_weights_until_its_mailbox_is_closed)
{
	char other[PATH_MAX];

	serve(DIRECT);
	snprintf(other, sizeof other, "%s/other", model_folder);
	synthesize(other, SHAPE_OF_MOST, "--format", "bf16", "99");
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_operator());
	const struct replay replay = new_replay(streamer, new_problem(streamer->peer, .rows = 2));

	assert_ok(moe_load(streamer->peer->client, SOURCE(NAME, NULL, model_folder), NULL, &err));
	assert_ok(run_replay(&replay));
	assert_ok(moe_load(streamer->peer->client, SOURCE(NAME, NULL, other), NULL, &err));
	assert_ok(finish_step(streamer));
	for (int i = 0; i < 2; i++) {
		assert_fails(run_replay(&replay), -ESTALE, "open the model again");
		ck_assert_int_eq(moe_error_reason(&err), MOE_REASON_STALE_MODEL);
	}
	ck_assert_uint_eq(memory_for(streamer->peer, "lent"), moe_model_layer(streamer->peer->model, 0)->weight_bytes);
	assert_cuda(GraphExecDestroy, replay.graph);
	moe_mailbox_close(streamer->mailbox);
	await_nothing_lent(streamer->peer);
}
END_TEST

START_TEST(lent_bytes_return_when_the_client_hangs_up)
{
	int status;

	serve(DIRECT);
	const pid_t child = fork();
	if (child == 0) {
		use_gpu(0);
		struct streamer *streamer = new_streamer(new_peer());
		new_replay(streamer, new_problem(streamer->peer, .rows = 1));
		raise(SIGSTOP);
		_exit(EXIT_FAILURE);
	}
	ck_assert(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));

	struct peer *peer = new_operator();
	assert_ok(moe_unload(peer->client, SOURCE(NAME), NULL, &err));
	const uint64_t lent = memory_for(peer, "lent");
	kill(child, SIGKILL);
	ck_assert_int_eq(waitpid(child, NULL, 0), child);
	ck_assert_uint_eq(lent, moe_model_layer(peer->model, 0)->weight_bytes);
	await_nothing_lent(peer);
}
END_TEST

/* The second time, the daemon stops in order, and so revokes the weights. */
START_TEST(calls_outlive_a_daemon_only_if_it_is_killed)
{
	serve(DIRECT);
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	const struct replay replay = new_replay(streamer, new_problem(streamer->peer, .rows = 2));

	kill(daemon_under_test.pid, _i ? SIGTERM : SIGKILL);
	ck_assert_int_eq(daemon_exit_status(), _i ? 0 : 128 + SIGKILL);
	usleep(150000); /* The client looks at its connection every 100 ms. */
	if (_i) {
		assert_fails(run_replay(&replay), -ECONNRESET, "lost the daemon");
		return;
	}
	assert_ok(run_replay(&replay));
	problem_upload(replay.problem);
	enqueue_and_join(streamer, replay.id);
	assert_ok(finish_step(streamer));
	ck_assert_mem_eq(problem_snapshot(replay.problem), replay.expected, replay.problem->size);
}
END_TEST

void add_direct_gpu_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "direct");

	tcase_add_loop_test(tests, every_operation_gives_the_daemons_bits, 0, 1 + HAVE_HOPPER);
	tcase_add_test(tests, a_graph_keeps_its_adapters_and_its_scratch_memory);
	tcase_add_test(tests, a_bad_id_in_any_replay_fails_one_check);
	tcase_add_test(tests, replays_count_as_the_daemons_own_batches_do);
	tcase_add_test(tests, some_calls_are_never_direct);
	tcase_add_loop_test(tests, a_driver_that_will_not_do_leaves_the_calls_to_the_daemon, 0, ARRAY_SIZE(flaws));
	tcase_add_test(tests, direct_cpu_lends_nothing_on_a_gpu);
	tcase_add_test(tests, weights_that_no_graph_names_are_let_go);
	tcase_add_test(tests, a_graph_holds_its_weights_until_its_mailbox_is_closed);
	tcase_add_test(tests, lent_bytes_return_when_the_client_hangs_up);
	tcase_add_loop_test(tests, calls_outlive_a_daemon_only_if_it_is_killed, 0, 2);
}
