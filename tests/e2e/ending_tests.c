/* Requests and subscriptions that end early: by cancellation, by a deadline, or because the daemon stops. */
#include <signal.h>

#include "daemon/net/limits.h"
#include "tests/e2e/problem.h"

START_TEST(cancelling_ends_one_request)
{
	serve("--max-batch-tokens", "2");
	struct peer *peer = new_peer();
	struct moe_request *endless = start_endless_request(peer, 0);
	struct problem *other = new_problem(peer, .rows = 9);

	problem_submit(other);
	assert_ok(moe_cancel(endless, &err));
	assert_fails(moe_wait(endless, MOE_FOREVER, &err), -ECANCELED, "cancelled by the client");
	problem_check(other);
	ck_assert_double_eq(statistic("requests_in_flight"), 0);
}
END_TEST

START_TEST(cancelling_too_late_does_nothing)
{
	serve();
	struct problem *problem = new_problem(new_peer(), .rows = 2);

	problem_submit(problem);
	await_statistic("requests_completed", 1);
	assert_ok(moe_cancel(problem->request, &err));
	problem_check(problem);
	assert_ok(moe_cancel(problem->request, &err));
	problem_solve(problem);
}
END_TEST

START_TEST(a_request_that_is_overdue_never_starts)
{
	serve();
	struct problem *problem = new_problem(new_peer(), .rows = 2);

	problem->call.deadline_us = 1;
	problem_submit(problem);
	assert_fails(moe_wait(problem->request, MOE_FOREVER, &err), -ETIME, "the deadline passed");
	ck_assert_double_eq(statistic("batches"), 0);

	problem->call.deadline_us = UINT64_MAX;
	problem_solve(problem);
}
END_TEST

START_TEST(a_deadline_ends_a_long_request_between_chunks)
{
	serve("--max-batch-tokens", "1");
	struct peer *peer = new_peer();
	struct moe_call call = endless_call(peer, 0);

	call.deadline_us = 20000;
	assert_fails(moe_run(peer->client, &call, &err), -ETIME, "the deadline passed");
	assert_daemon_works();
}
END_TEST

static bool next_sample_holds(struct moe_subscription *subscription, const char *text)
{
	char *sample;

	assert_ok(moe_subscription_next(subscription, MOE_FOREVER, &sample, &err));
	bool found = strstr(sample, text);
	free(sample);
	return found;
}

START_TEST(a_subscription_follows_the_daemon_until_it_stops)
{
	struct moe_subscription *subscription;
	char *sample;
	int r;

	serve();
	assert_ok(moe_subscribe(new_peer()->client, MOE_TOPIC_STATS, 10, &subscription, &err));
	ck_assert(next_sample_holds(subscription, "\"requests_completed\":0,"));
	assert_daemon_works();
	while (!next_sample_holds(subscription, "\"requests_completed\":1,"))
		continue;

	kill(daemon_under_test.pid, SIGTERM);
	while ((r = moe_subscription_next(subscription, MOE_FOREVER, &sample, &err)) == 0)
		free(sample);
	assert_fails(r, -ESHUTDOWN, "shutting down");
	ck_assert_int_eq(daemon_exit_status(), 0);
}
END_TEST

START_TEST(a_bad_subscription_is_refused_by_name)
{
	struct moe_subscription *last, *refused;

	serve();
	struct moe_client *client = new_peer()->client;

	assert_fails(moe_subscribe(client, MOE_TOPIC_STATS, 9, &refused, &err), -EINVAL, "under the limit of 10");
	assert_fails(moe_subscribe(client, 9, 10, &refused, &err), -ENOTSUP, "unknown topic 9");
	for (int i = 0; i < MAX_SUBSCRIPTIONS; i++)
		assert_ok(moe_subscribe(client, MOE_TOPIC_MODELS, 1000, &last, &err));
	assert_fails(moe_subscribe(client, MOE_TOPIC_MODELS, 1000, &refused, &err), -ENOSPC, "8 subscriptions");
	moe_unsubscribe(last);
	assert_ok(moe_subscribe(client, MOE_TOPIC_MODELS, 1000, &last, &err));
}
END_TEST

static void start_draining(struct peer *peer)
{
	struct moe_model *model;
	int r;

	kill(daemon_under_test.pid, SIGTERM);
	while ((r = moe_model_open(peer->client, NULL, &model, &err)) == 0)
		moe_model_close(model);
	assert_fails(r, -ESHUTDOWN, "shutting down");
}

START_TEST(stopping_lets_requests_in_flight_finish)
{
	serve("--max-batch-tokens", "1", "--drain-timeout-ms", "1000000");
	struct peer *holder = new_peer();
	struct moe_request *endless = start_endless_request(holder, 1);
	struct problem *problem = new_problem(new_peer(), .rows = 3000);

	problem_submit(problem);
	assert_ok(moe_wait_rows(problem->request, 1, MOE_FOREVER, &err));
	start_draining(holder);
	problem_check(problem);

	assert_ok(moe_cancel(endless, &err));
	assert_fails(moe_wait(endless, MOE_FOREVER, &err), -ECANCELED, "cancelled");
	ck_assert_int_eq(daemon_exit_status(), 0);
}
END_TEST

/* By the time limit, or by a second signal. */
START_TEST(a_drain_that_is_cut_short_answers_every_request)
{
	serve("--max-batch-tokens", "1", "--drain-timeout-ms", _i ? "1000000" : "20");
	struct peer *peer = new_peer();
	struct moe_request *a = start_endless_request(peer, 0), *b = start_endless_request(peer, 1);

	if (_i)
		start_draining(peer);
	kill(daemon_under_test.pid, SIGTERM);
	assert_fails(moe_wait(a, MOE_FOREVER, &err), -ESHUTDOWN, "shutting down");
	assert_fails(moe_wait(b, MOE_FOREVER, &err), -ESHUTDOWN, "shutting down");
	ck_assert_int_eq(daemon_exit_status(), 0);
	assert_fails(moe_submit(a, &err), -ECONNRESET, "lost the daemon: the daemon is shutting down");
}
END_TEST

void add_ending_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "ending");

	tcase_add_test(tests, cancelling_ends_one_request);
	tcase_add_test(tests, cancelling_too_late_does_nothing);
	tcase_add_test(tests, a_request_that_is_overdue_never_starts);
	tcase_add_test(tests, a_deadline_ends_a_long_request_between_chunks);
	tcase_add_loop_test(tests, a_drain_that_is_cut_short_answers_every_request, 0, 2);
	if (strcmp(device, "cpu") != 0)
		return; /* the rest would show nothing more, and slowly */
	tcase_add_test(tests, a_subscription_follows_the_daemon_until_it_stops);
	tcase_add_test(tests, a_bad_subscription_is_refused_by_name);
	tcase_add_test(tests, stopping_lets_requests_in_flight_finish);
}
