/* Clients that run the daemon's layers themselves, through libmoe. */
#include <fenv.h>
#include <json-c/json.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/e2e/problem.h"

#define NAME basename(model_folder)
#define DIRECT "--direct", "cpu"

/* One token of this is enough work for several threads. */
#define LARGER_SHAPE "qwen3_moe:512,256,16,4"

static void configure(struct peer *peer, enum moe_direct_policy policy, uint32_t threads, moe_parallel *parallel)
{
	const struct moe_direct_options options = { sizeof options, policy, threads, parallel };

	assert_ok(moe_direct_configure(peer->client, &options, &err));
}

static struct peer *direct_peer(void)
{
	struct peer *peer = new_peer();

	configure(peer, MOE_DIRECT_ALWAYS, 2, NULL);
	return peer;
}

static int run(struct problem *problem)
{
	problem_upload(problem);
	return moe_run(problem->peer->client, &problem->call, &err);
}

/* Requires that the call runs in this process, and leaves the buffer as the daemon does. */
static void assert_runs_directly(struct problem *problem)
{
	const double before = statistic("requests_direct");

	problem_submit(problem);
	assert_ok(moe_wait(problem->request, MOE_FOREVER, &err));

	const uint8_t *expected = problem_snapshot(problem);
	assert_ok(run(problem));
	ck_assert_mem_eq(problem_snapshot(problem), expected, problem->size);
	ck_assert_double_eq(statistic("requests_direct"), before + 1);
}

static struct moe_adapter *open_adapter(struct peer *peer, const char *name)
{
	struct moe_adapter *adapter;

	assert_ok(moe_adapter_open(peer->model, name, &adapter, &err));
	return adapter;
}

/* ---- Results ---- */

START_TEST(every_operation_gives_the_daemons_bits)
{
	static const char *const formats[] = { "bf16", "int4", "mxfp4" };

	serve_shape(LARGER_SHAPE, formats[_i], DIRECT, "--activations", "quantized", "--max-batch-tokens", "16");
	struct peer *peer = direct_peer();

	for (enum moe_op op = MOE_OP_EXPERTS; op <= MOE_OP_ROUTE; op++) {
		assert_runs_directly(new_problem(peer, op, .rows = 1));
		assert_runs_directly(
			new_problem(peer, op, .layer = 1, .rows = 37, .x = MOE_BF16, .ids = MOE_I64, .padding = 3));
	}
	assert_runs_directly(new_problem(peer, MOE_OP_EXPERTS, .rows = 9, .top_k = 13, .in_place = true));
}
END_TEST

START_TEST(adapters_hold_across_batches)
{
	serve_with(SHAPE_OF_MOST, "fp8", 2, (const char *[]){ DIRECT, "--max-batch-tokens", "3", NULL });
	struct problem *problem = new_problem(direct_peer(), .rows = 10);
	struct moe_adapter *first = open_adapter(problem->peer, "0"), *second = open_adapter(problem->peer, "1");
	struct moe_adapter_range ranges[] = { { first, 1, 4 }, { second, 5, 1 }, { NULL, 6, 1 }, { first, 8, 1 } };

	problem->call.adapter = second;
	assert_runs_directly(problem);
	problem->call.adapter = NULL;
	problem->call.adapter_ranges = ranges;
	problem->call.n_adapter_ranges = ARRAY_SIZE(ranges);
	assert_runs_directly(problem);

	ranges[3].rows = 3;
	assert_fails(run(problem), -ERANGE, "3 rows from row 8 leave a request of 10");
	ranges[3].rows = 1;
	ranges[1].first_row = 4;
	assert_fails(run(problem), -EINVAL, "adapter range 1: it starts at row 4");
}
END_TEST

START_TEST(a_blocking_request_has_a_result)
{
	serve(DIRECT, "--max-batch-tokens", "4");
	struct problem *problem = new_problem(direct_peer(), .rows = 10, .flags = MOE_CALL_BLOCKING);

	problem_submit(problem);
	ck_assert(moe_request_done(problem->request));
	ck_assert_uint_eq(moe_request_rows_done(problem->request), 10);
	problem_check(problem);
	ck_assert_uint_eq(moe_request_result(problem->request)->batches, 3);
	ck_assert_uint_eq(moe_request_result(problem->request)->batch_rows, 4);
	ck_assert_double_eq(statistic("requests_direct"), 1);
}
END_TEST

START_TEST(errors_are_the_daemons)
{
	serve(DIRECT);
	struct problem *problem = new_problem(direct_peer(), MOE_OP_EXPERTS, .rows = 3, .in_place = true);

	problem->ids[TOP_K + 1] = EXPERTS;
	assert_fails(run(problem), -ERANGE, "ids[1][1] names expert 16");
	problem->ids[TOP_K + 1] = 0;
	problem->call.y.offset = problem->size;
	assert_fails(moe_run(problem->peer->client, &problem->call, &err), -ERANGE, "y: 3 rows");
	problem->call.layer = 7;
	assert_fails(moe_run(problem->peer->client, &problem->call, &err), -ENOENT, "layer 7");
	ck_assert_double_eq(statistic("requests_failed"), 3);
	ck_assert_double_eq(statistic("requests_completed"), 0);
}
END_TEST

START_TEST(the_callers_rounding_changes_nothing)
{
	serve(DIRECT);
	struct problem *problem = new_problem(direct_peer(), .rows = 5);

	assert_ok(run(problem));

	const uint8_t *expected = problem_snapshot(problem);
	problem_upload(problem);
	fesetround(FE_UPWARD);
	assert_ok(moe_run(problem->peer->client, &problem->call, &err));
	volatile float tiny = 0x1p-140f;
	ck_assert(1 + tiny > 1); /* The caller still rounds upward, and still has subnormals. */
	fesetround(FE_TONEAREST);
	ck_assert_mem_eq(problem_snapshot(problem), expected, problem->size);
}
END_TEST

/* ---- Which calls ---- */

static void *run_in_thread(void *problem)
{
	return (void *)(intptr_t)run(problem);
}

START_TEST(some_calls_need_the_daemon)
{
	serve(DIRECT);
	struct peer *peer = direct_peer();
	struct problem *problem = new_problem(peer, .rows = 2);

	switch (_i) {
	case 0:
		problem->call.priority = MOE_PRIORITY_HIGH;
		break;
	case 1:
		problem->call.deadline_us = UINT32_MAX;
		break;
	case 2:
		problem->call.flags = MOE_CALL_REPORT;
		break;
	default:
		configure(peer, MOE_DIRECT_NEVER, 0, NULL);
	}
	assert_ok(run(problem));
	problem_check_rows(problem, 2);
	ck_assert_double_eq(statistic("requests_direct"), 0);
}
END_TEST

START_TEST(a_small_stack_is_spared)
{
	pthread_attr_t attributes;
	pthread_t thread;
	void *result;

	serve(DIRECT);
	struct problem *problem = new_problem(direct_peer(), .rows = 2);

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, 128 << 10);
	ck_assert_int_eq(pthread_create(&thread, &attributes, run_in_thread, problem), 0);
	pthread_attr_destroy(&attributes);
	pthread_join(thread, &result);
	ck_assert_ptr_null(result);
	problem_check_rows(problem, 2);
#ifndef __SANITIZE_THREAD__ /* That enlarges the stack. */
	ck_assert_double_eq(statistic("requests_direct"), 0);
#endif
}
END_TEST

START_TEST(a_daemon_lends_nothing_by_default)
{
	serve();
	struct problem *problem = new_problem(direct_peer(), .rows = 2);

	ck_assert(!(moe_daemon_features(problem->peer->client) & MOE_FEATURE_DIRECT_CPU));
	assert_fails(moe_direct_check(problem->peer->client, &err), -ENOTSUP, "it needs --direct");
	assert_ok(run(problem));
	ck_assert_double_eq(statistic("requests_direct"), 0);
}
END_TEST

START_TEST(the_environment_sets_the_policy)
{
	struct moe_client *client;

	serve(DIRECT);
	assert_runs_directly(new_problem(new_peer(), .rows = 1));
	setenv("MOED_DIRECT", "never", true);
	assert_ok(run(new_problem(new_peer(), .rows = 1)));
	ck_assert_double_eq(statistic("requests_direct"), 1);
	setenv("MOED_DIRECT", "yes", true);
	assert_fails(moe_connect(daemon_under_test.socket, NULL, &client, &err), -EINVAL, "auto, always or never");
}
END_TEST

/* Each path's turn comes, whichever is faster. */
START_TEST(two_clients_try_the_daemon)
{
	serve(DIRECT);
	struct problem *problems[] = { new_problem(new_peer(), .rows = 1), new_problem(new_peer(), .rows = 1) };

	problem_upload(problems[0]);
	problem_upload(problems[1]);
	for (int turn = 0; turn < 2; turn++) {
		const double direct = statistic("requests_direct"), all = statistic("requests_completed");

		while (turn ? statistic("requests_direct") == direct
			    : statistic("requests_completed") - statistic("requests_direct") == all - direct)
			for (size_t i = 0; i < 20; i++)
				assert_ok(moe_run(problems[i % 2]->peer->client, &problems[i % 2]->call, &err));
	}
	problem_check_rows(problems[0], 1);
}
END_TEST

/* ---- Threads ---- */

static unsigned n_lendings, lent_threads;

struct lent {
	void (*body)(void *);
	void *argument;
};

static void *run_lent(void *lent)
{
	((struct lent *)lent)->body(((struct lent *)lent)->argument);
	return NULL;
}

static void lend(void (*body)(void *), void *argument, unsigned threads, unsigned flags)
{
	struct lent lent = { body, argument };
	const unsigned count = lent_threads;
	pthread_t others[8];

	n_lendings++;
	for (unsigned i = 1; i < count; i++)
		ck_assert_int_eq(pthread_create(&others[i], NULL, run_lent, &lent), 0);
	body(argument);
	for (unsigned i = 1; i < count; i++)
		pthread_join(others[i], NULL);
}

START_TEST(a_lender_may_give_any_number_of_threads)
{
	serve_shape(LARGER_SHAPE, "bf16", DIRECT);
	struct problem *problem = new_problem(direct_peer(), .rows = 20);

	assert_runs_directly(problem);
	configure(problem->peer, MOE_DIRECT_ALWAYS, 3, lend);
	for (lent_threads = 1; lent_threads <= 4; lent_threads++)
		assert_runs_directly(problem);
	ck_assert_uint_eq(n_lendings, 4);
}
END_TEST

START_TEST(a_forked_child_only_frees)
{
	int status;

	serve_shape(LARGER_SHAPE, "bf16", DIRECT);
	struct problem *problem = new_problem(direct_peer(), .rows = 4);

	assert_runs_directly(problem);

	const pid_t child = fork();
	if (child == 0) {
		const int r = moe_run(problem->peer->client, &problem->call, &err);

		moe_disconnect(problem->peer->client);
		_exit(r != -ECHILD);
	}
	ck_assert(waitpid(child, &status, 0) == child && status == 0);
	assert_runs_directly(problem);
}
END_TEST

/* ---- Statistics ---- */

static json_object *layer_statistics(struct peer *peer, size_t layer)
{
	json_object *root = query(peer->client, MOE_TOPIC_STATS), *found;

	ck_assert_int_eq(json_pointer_getf(root, &found, "/models/0/layers/%zu", layer), 0);
	json_object_get(found);
	json_object_put(root);
	return found;
}

START_TEST(the_statistics_are_those_of_calls_through_the_daemon)
{
	static const char *const totals[] = { "tokens", "flop", "read_bytes", "requests_completed", "batches" };
	static const char *const of_layer[] = { "expert_counts", "scored_tokens", "load_balance_loss", "z_loss" };
	double after_direct[ARRAY_SIZE(totals)];

	serve(DIRECT);
	struct peer *peer = direct_peer();
	struct problem *problem = new_problem(peer, .rows = 40);

	assert_ok(run(problem));
	for (size_t i = 0; i < ARRAY_SIZE(totals); i++)
		ck_assert_double_gt(after_direct[i] = statistic(totals[i]), 0);

	json_object *direct = layer_statistics(peer, 0);
	assert_ok(moe_load(new_operator()->client, SOURCE(NAME, NULL, model_folder), NULL,
			   &err)); /* This zeroes a layer's. */
	problem_solve(problem);

	json_object *served = layer_statistics(peer, 0);
	for (size_t i = 0; i < ARRAY_SIZE(totals); i++)
		ck_assert_double_eq(statistic(totals[i]), 2 * after_direct[i]);
	for (size_t i = 0; i < ARRAY_SIZE(of_layer); i++)
		ck_assert_str_eq(json_object_to_json_string(json_object_object_get(direct, of_layer[i])),
				 json_object_to_json_string(json_object_object_get(served, of_layer[i])));
	json_object_put(direct);
	json_object_put(served);
}
END_TEST

START_TEST(rows_of_padding_are_counted)
{
	serve_shape("mixtral:256,4096,8,2", "int4", DIRECT);
	struct problem *problem = new_problem(direct_peer(), MOE_OP_EXPERTS, .rows = 256, .top_k = 32);

	for (size_t slot = 0; slot < (size_t)256 * 32; slot++)
		problem->ids[slot] = MOE_EXPERT_NONE;
	for (int i = 0; i < 5; i++)
		assert_ok(run(problem));
	ck_assert_double_eq(statistic("requests_direct"), 5);
}
END_TEST

START_TEST(a_stopped_daemon_holds_no_call_up)
{
	serve(DIRECT);
	struct problem *problem = new_problem(direct_peer(), .rows = 200);

	assert_ok(run(problem));
	pause_daemon();
	for (int i = 0; i < 100; i++) /* This is more than the log holds. */
		assert_ok(run(problem));
	resume_daemon();
	ck_assert_double_gt(statistic("requests_direct"), 50);
	assert_runs_directly(problem);
}
END_TEST

/* ---- Changes and endings ---- */

static void await_lent(struct peer *peer, bool some)
{
	while ((memory_for(peer, "lent") > 0) != some)
		usleep(2000);
}

START_TEST(unloaded_weights_are_counted_until_the_last_client_lets_go)
{
	serve(DIRECT);
	struct peer *admin = new_operator();
	struct problem *problems[] = { new_problem(direct_peer(), .rows = 1), new_problem(direct_peer(), .rows = 1) };
	const uint64_t layer_bytes = moe_model_layer(admin->model, 0)->weight_bytes;

	assert_ok(run(problems[0]));
	assert_ok(run(problems[1]));
	ck_assert_uint_eq(memory_for(admin, "lent"), 0);
	assert_ok(moe_unload(admin->client, SOURCE(NAME), NULL, &err));
	ck_assert_uint_eq(memory_for(admin, "weights"), 0);
	ck_assert_uint_eq(memory_for(admin, "lent"), layer_bytes);

	assert_fails(run(problems[0]), -ESTALE, "open the model again");
	ck_assert_uint_eq(memory_for(admin, "lent"), layer_bytes);
	if (_i) {
		moe_model_close(problems[1]->peer->model);
	} else {
		moe_disconnect(problems[1]->peer->client);
		problems[1]->peer->client = NULL;
	}
	await_lent(admin, false);
}
END_TEST

START_TEST(a_client_follows_a_load_of_the_same_weights)
{
	serve_with(SHAPE_OF_MOST, "bf16", 1, (const char *[]){ DIRECT, NULL });
	struct peer *admin = new_operator();
	struct problem *problem = new_problem(direct_peer(), .rows = 3);

	problem->call.adapter = open_adapter(problem->peer, "0");
	assert_runs_directly(problem);
	assert_ok(moe_load(admin->client, SOURCE(NAME, NULL, model_folder), NULL, &err));
	await_lent(admin, true);
	assert_runs_directly(problem);
	await_lent(admin, false);

	assert_ok(moe_load(admin->client, SOURCE(NAME, NULL, model_folder), NULL, &err));
	problem->call.priority = MOE_PRIORITY_LOW; /* Calls through the daemon let the weights go too. */
	for (; memory_for(admin, "lent") > 0; usleep(20000))
		assert_ok(moe_run(problem->peer->client, &problem->call, &err));
	problem->call.priority = MOE_PRIORITY_NORMAL;

	assert_ok(moe_unload(admin->client, SOURCE(NAME, "0"), NULL, &err));
	assert_fails(run(problem), -ESTALE, "open the adapter again");
	problem->call.adapter = NULL;
	assert_runs_directly(problem);
}
END_TEST

START_TEST(a_daemon_that_stops_takes_its_weights_back)
{
	serve(DIRECT);
	struct problem *problem = new_problem(direct_peer(), .rows = 1);

	assert_ok(run(problem));
	kill(daemon_under_test.pid, SIGTERM);
	ck_assert_int_eq(daemon_exit_status(), 0);
	assert_fails(run(problem), -ECONNRESET, "lost the daemon");
}
END_TEST

START_TEST(calls_outlive_a_killed_daemon_until_another_comes)
{
	struct sockaddr_un address = { AF_UNIX };
	int r;

	serve(DIRECT);
	struct problem *problem = new_problem(new_peer(), .rows = 3);

	assert_ok(run(problem));

	const uint8_t *expected = problem_snapshot(problem);
	kill(daemon_under_test.pid, SIGKILL);
	waitid(P_PID, (id_t)daemon_under_test.pid, &(siginfo_t){ 0 }, WEXITED | WNOWAIT);
	for (int i = 0; i < 3; i++, usleep(120000)) { /* The client looks for the daemon meanwhile. */
		assert_ok(run(problem));
		ck_assert_mem_eq(problem_snapshot(problem), expected, problem->size);
	}

	const int successor = socket(AF_UNIX, SOCK_STREAM, 0);
	snprintf(address.sun_path, sizeof address.sun_path, "%s", daemon_under_test.socket);
	unlink(address.sun_path);
	ck_assert(bind(successor, (struct sockaddr *)&address, sizeof address) == 0 && listen(successor, 8) == 0);
	while ((r = run(problem)) == 0)
		usleep(2000);
	assert_fails(r, -ECONNRESET, "lost the daemon");
	close(successor);
	ck_assert_int_eq(daemon_exit_status(), 128 + SIGKILL);
}
END_TEST

void add_direct_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "direct");

	tcase_add_loop_test(tests, every_operation_gives_the_daemons_bits, 0, 3);
	tcase_add_test(tests, adapters_hold_across_batches);
	tcase_add_test(tests, a_blocking_request_has_a_result);
	tcase_add_test(tests, errors_are_the_daemons);
	tcase_add_test(tests, the_callers_rounding_changes_nothing);
	tcase_add_loop_test(tests, some_calls_need_the_daemon, 0, 4);
	tcase_add_test(tests, a_small_stack_is_spared);
	tcase_add_test(tests, a_daemon_lends_nothing_by_default);
	tcase_add_test(tests, the_environment_sets_the_policy);
	tcase_add_test(tests, two_clients_try_the_daemon);
	tcase_add_test(tests, a_lender_may_give_any_number_of_threads);
	tcase_add_test(tests, a_forked_child_only_frees);
	tcase_add_test(tests, the_statistics_are_those_of_calls_through_the_daemon);
	tcase_add_test(tests, rows_of_padding_are_counted);
	tcase_add_test(tests, a_stopped_daemon_holds_no_call_up);
	tcase_add_loop_test(tests, unloaded_weights_are_counted_until_the_last_client_lets_go, 0, 2);
	tcase_add_test(tests, a_client_follows_a_load_of_the_same_weights);
	tcase_add_test(tests, a_daemon_that_stops_takes_its_weights_back);
	tcase_add_test(tests, calls_outlive_a_killed_daemon_until_another_comes);
}
