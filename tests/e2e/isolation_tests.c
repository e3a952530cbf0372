/* Clients that die, leave or meddle at the worst moment. */
#include <dirent.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/e2e/problem.h"
#include "tests/e2e/wire.h"

#define NOBODY 65534

/* The daemon's descriptors, and its mappings of shared memory, which the stand-in driver's device memory is too. */
static int count_holdings(void)
{
	char path[64], line[512];
	int n = 0;

	snprintf(path, sizeof path, "/proc/%d/fd", (int)daemon_under_test.pid);
	DIR *fds = opendir(path);
	snprintf(path, sizeof path, "/proc/%d/maps", (int)daemon_under_test.pid);
	FILE *maps = fopen(path, "r");
	ck_assert(fds && maps);
	while (readdir(fds))
		n++;
	while (fgets(line, sizeof line, maps))
		n += strstr(line, "memfd:") != NULL;
	closedir(fds);
	fclose(maps);
	return n;
}

static void await_cleanup(void)
{
	await_statistic("clients", 1);
	await_statistic("buffers", 0);
	ck_assert_double_eq(statistic("requests_in_flight"), 0);
	ck_assert_double_eq(statistic("buffer_bytes"), 0);
}

START_TEST(killed_clients_leave_nothing_behind)
{
	serve();
	for (int round = 0; round < 3; round++) /* the first use of each kind may set something up for good */
		kill_a_busy_client(buffer_kind(round));
	await_cleanup();

	int baseline = count_holdings();
	for (int round = 0; round < 100; round++)
		kill_a_busy_client(buffer_kind(round));
	await_cleanup();
	ck_assert_int_eq(count_holdings(), baseline);
	assert_daemon_works();
}
END_TEST

START_TEST(a_release_waits_for_the_requests_before_it)
{
	Moe__Release release = MOE__RELEASE__INIT;

	serve("--max-batch-tokens", "8");
	wire_open();
	Moe__Submit *submit = wire_submission(20);

	release.resource = submit->x->buffer;
	pause_daemon();
	uint64_t running = wire_send(COMMAND(SUBMIT, submit, submit));
	uint64_t releasing = wire_send(COMMAND(RELEASE, release, &release));
	uint64_t too_late = wire_send(COMMAND(SUBMIT, submit, submit));
	resume_daemon();

	uint32_t rows_done = 0;
	bool refused = false;
	for (const Moe__Reply *reply; (reply = wire_reply())->id != releasing;) {
		if (reply->id == too_late)
			refused = reply->body_case == MOE__REPLY__BODY_ERROR && reply->error->code == ENOENT;
		else if (reply->id == running && reply->body_case == MOE__REPLY__BODY_PROGRESS)
			ck_assert_uint_eq(reply->progress->rows_done, rows_done += 8);
		else if (reply->id == running && reply->body_case == MOE__REPLY__BODY_RESULT)
			rows_done += 4;
	}
	ck_assert(rows_done == 20 && refused);
	ck_assert_double_eq(statistic("buffers"), 0);
}
END_TEST

START_TEST(a_client_that_leaves_mid_stream_takes_only_its_own_work)
{
	serve("--max-batch-tokens", "8");
	struct problem *stayer = new_problem(new_peer(), .rows = 3);
	struct problem *long_stayer = new_problem(stayer->peer, .rows = 100);
	struct peer *leaver = new_peer();

	start_endless_request(leaver, 0);
	problem_solve(stayer);
	ck_assert_double_eq(statistic("requests_in_flight"), 1);

	problem_submit(long_stayer);
	moe_disconnect(leaver->client);
	leaver->client = NULL;
	problem_check(long_stayer);
	await_statistic("requests_in_flight", 0);
	ck_assert_double_eq(statistic("requests_failed"), 1);
}
END_TEST

static atomic_bool meddling;

static void *rewrite_ids(void *argument)
{
	struct problem *problem = argument;
	volatile int32_t *ids = (int32_t *)((char *)moe_buffer_data(problem->buffer) + problem->call.ids.offset);

	for (uint32_t i = 0; meddling; i++)
		ids[i % (problem->spec.rows * TOP_K)] = i % 3 ? (int32_t)(i % EXPERTS) : INT32_MAX - 1;
	return NULL;
}

START_TEST(ids_rewritten_during_a_request_hurt_nobody)
{
	serve();
	struct problem *meddler = new_problem(new_peer(), .op = MOE_OP_EXPERTS, .rows = 1);
	struct problem *bystander = new_problem(new_peer(), .rows = 2);
	pthread_t thread;

	problem_solve(meddler);
	meddling = true;
	ck_assert_int_eq(pthread_create(&thread, NULL, rewrite_ids, meddler), 0);
	for (int round = 0; round < 30; round++) {
		assert_ok(moe_submit(meddler->request, &err));
		problem_solve(bystander);

		int r = moe_wait(meddler->request, MOE_FOREVER, &err);
		ck_assert(r == 0 || r == -ERANGE);
	}
	meddling = false;
	pthread_join(thread, NULL);
}
END_TEST

START_TEST(another_user_can_share_buffers)
{
	int status;

	serve();
	layer_desc(0);
	ck_assert(chmod(daemon_under_test.folder, 0755) == 0 && chown(daemon_under_test.socket, 0, NOBODY) == 0);
	pid_t child = check_fork();
	if (child == 0) {
		ck_assert(setgid(NOBODY) == 0 && setuid(NOBODY) == 0);
		assert_daemon_works();
		_exit(0);
	}
	ck_assert(waitpid(child, &status, 0) == child && status == 0);
}
END_TEST

START_TEST(host_memory_is_limited_for_one_client_and_for_all)
{
	struct moe_buffer *first, *buffer;

	serve("--max-host-buffer-mib", "4");
	struct moe_client *a = new_peer()->client, *b = new_peer()->client, *c = new_peer()->client;

	assert_ok(moe_buffer_create(a, MOE_BUFFER_HOST, 2 << 20, &first, &err));
	assert_fails(moe_buffer_create(a, MOE_BUFFER_HOST, 4096, &buffer, &err), -ENOSPC,
		     "a connection may have 2097152");
	assert_ok(moe_buffer_create(b, MOE_BUFFER_HOST, 2 << 20, &buffer, &err));
	assert_fails(moe_buffer_create(c, MOE_BUFFER_HOST, 4096, &buffer, &err), -ENOSPC, "all clients together");
	assert_ok(moe_buffer_release(first, &err));
	assert_daemon_works();
}
END_TEST

/* Rows that run no expert, or whose request fails, are where an earlier batch's values could come through. */
START_TEST(no_output_depends_on_what_another_client_left_in_scratch_memory)
{
	const uint8_t *outputs[2];

	serve();
	struct peer *secretive = new_peer();
	struct problem *spy = new_problem(new_peer(), .op = MOE_OP_EXPERTS, .rows = 3, .padding = 3);

	memset(spy->ids, 0xff, sizeof *spy->ids * 3 * TOP_K);
	spy->ids[TOP_K] = 1;
	spy->ids[2 * TOP_K] = _i ? EXPERTS : -1;
	for (unsigned short seed = 0; seed < 2; seed++) {
		problem_solve(new_problem(secretive, .rows = 20, .seed = seed));
		problem_submit(spy);
		ck_assert_int_eq(moe_wait(spy->request, MOE_FOREVER, &err), _i ? -ERANGE : 0);
		outputs[seed] = problem_snapshot(spy);
	}
	ck_assert_mem_eq(outputs[0], outputs[1], spy->size);
}
END_TEST

void add_isolation_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "isolation");

	tcase_add_test(tests, killed_clients_leave_nothing_behind);
	tcase_add_test(tests, a_release_waits_for_the_requests_before_it);
	tcase_add_test(tests, a_client_that_leaves_mid_stream_takes_only_its_own_work);
	tcase_add_test(tests, ids_rewritten_during_a_request_hurt_nobody);
	tcase_add_test(tests, host_memory_is_limited_for_one_client_and_for_all);
	tcase_add_loop_test(tests, no_output_depends_on_what_another_client_left_in_scratch_memory, 0, 2);
	if (geteuid() == 0)
		tcase_add_test(tests, another_user_can_share_buffers);
	else
		report_skipped("another_user_can_share_buffers", "only root can change user");
}
