/* The promises of moe.h. */
#include <fcntl.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/e2e/problem.h"

START_TEST(public_structs_keep_their_layout)
{
	ck_assert_uint_eq(sizeof(struct moe_error), 512);
	ck_assert_uint_eq(sizeof(struct moe_tensor), 32);
	ck_assert_uint_eq(offsetof(struct moe_tensor, dtype), 24);
	ck_assert_uint_eq(offsetof(struct moe_connect_options, name), 8);
	ck_assert_uint_eq(offsetof(struct moe_call, x), 32);
	ck_assert_uint_eq(offsetof(struct moe_call, ready), 160);
	ck_assert_uint_eq(offsetof(struct moe_call, adapter), 232);
	ck_assert_uint_eq(offsetof(struct moe_call, load_balance_alpha), 264);
	ck_assert_uint_eq(sizeof(struct moe_adapter_range), 16);
	ck_assert_uint_eq(offsetof(struct moe_adapter_info, fingerprint), 24);
	ck_assert_uint_eq(offsetof(struct moe_layer_info, vocabulary), 76);
	ck_assert_uint_eq(offsetof(struct moe_model_info, layer_numbers), 24);
	ck_assert_uint_eq(offsetof(struct moe_layer_info, format), 56);
	ck_assert_uint_eq(offsetof(struct moe_result, report), 32);
	ck_assert_uint_eq(offsetof(struct moe_routing_report, chance_imbalance), 56);
}
END_TEST

START_TEST(a_model_describes_its_layers)
{
	serve("--layers", "1");
	struct peer *peer = new_peer();
	const struct moe_model_info *info = moe_model_describe(peer->model);
	const struct moe_layer_info *layer = moe_model_layer(peer->model, 1);
	struct moe_model *model;

	ck_assert_str_eq(info->family, "deepseek_v3");
	ck_assert(info->n_layers == 1 && info->layer_numbers[0] == 1 && !moe_model_layer(peer->model, 0));
	ck_assert(layer->hidden == HIDDEN && layer->width == 40 && layer->experts == EXPERTS && layer->top_k == TOP_K);
	ck_assert(layer->shared_width == layer_desc(1)->shared.width && layer->chunk_rows == 512 &&
		  layer->max_top_k == 32);
	ck_assert_uint_ge(layer->weight_bytes, (size_t)3 * HIDDEN * 40 * EXPERTS * 2);
	ck_assert_str_eq(layer->device, "cpu");
	ck_assert_str_eq(layer->format, "BF16");
	assert_fails(moe_model_open(peer->client, "other", &model, &err), -ENOENT,
		     "no model 'other'; the daemon serves moed-model");
}
END_TEST

START_TEST(a_bad_call_is_refused_by_name)
{
	serve();
	struct problem *problem = new_problem(new_peer(), .op = MOE_OP_EXPERTS, .rows = 4);
	struct problem *foreign = new_problem(new_peer(), .rows = 4);

#define REFUSED(change, code, text)                                                                                    \
	do {                                                                                                           \
		struct moe_call call = problem->call;                                                                  \
		change;                                                                                                \
		assert_fails(moe_run(problem->peer->client, &call, &err), code, text);                                 \
	} while (0)

	REFUSED(call.size = 0, -EINVAL, "size field of struct moe_call");
	REFUSED(call.op = 9, -ENOTSUP, "unknown operation 9");
	REFUSED(call.flags = 8, -ENOTSUP, "flags 0x8");
	REFUSED(call.x.scale = 1, -EINVAL, "x: only F8_E4M3 takes a scale");
	REFUSED(call.x.dtype = MOE_F8_E4M3, -EINVAL, "x: F8_E4M3 needs a positive, finite scale");
	REFUSED(call.priority = 2, -ENOTSUP, "unknown priority 2");
	REFUSED((call.flags = MOE_CALL_ALPHA, call.load_balance_alpha = -1), -EINVAL, "load_balance_alpha is -1");
	REFUSED((call.flags = MOE_CALL_ALPHA, call.load_balance_alpha = NAN), -EINVAL, "load_balance_alpha is nan");
	REFUSED(call.n_adapter_ranges = 1, -EINVAL, "counts 1 adapter_ranges, and has none");
	REFUSED((call.op = MOE_OP_LAYER, call.logits = call.x), -EINVAL, "logits: the layer operation has no use");
	REFUSED(call.model = NULL, -EINVAL, "no model");
	REFUSED(call.model = foreign->peer->model, -EINVAL, "model belongs to another connection");
	REFUSED(call.y.buffer = foreign->buffer, -EINVAL, "y belongs to another connection");
	REFUSED(call.layer = 2, -ENOENT, "layer 2 of");
	REFUSED(call.top_k = 33, -EINVAL, "top_k is 33");
	REFUSED((call.op = MOE_OP_LAYER, call.top_k = 2), -EINVAL, "router chooses 4");
	REFUSED(call.op = MOE_OP_ROUTE, -EINVAL, "y: the route operation has no use");
	REFUSED(call.ids.buffer = NULL, -EINVAL, "ids: missing");
	REFUSED(call.x.dtype = MOE_I32, -EINVAL, "x: the dtype is I32");
	REFUSED(call.ids.dtype = MOE_F32, -EINVAL, "must be I32 or I64");
	REFUSED(call.weights.dtype = 99, -EINVAL, "weights: the dtype is unknown (99)");
	REFUSED(call.x.offset = 2, -EINVAL, "x: offset 2 is not aligned");
	REFUSED(call.x.row_stride = HIDDEN - 1, -EINVAL, "stride of 71");
	REFUSED(call.rows = 1000, -ERANGE, "x: 1000 rows");
	REFUSED(call.weights.offset += 4, -ERANGE, "weights: 4 rows");
	REFUSED(call.y.offset = UINT64_MAX - 3, -ERANGE, "do not fit");
	REFUSED(call.y.row_stride = UINT64_C(1) << 62, -ERANGE, "do not fit");
	REFUSED((call.y = call.x, call.x.dtype = MOE_BF16), -EINVAL, "y starts where x does");
	problem_solve(problem);
}
END_TEST

START_TEST(a_newer_struct_works_unless_it_asks_for_more)
{
	serve();
	struct problem *problem = new_problem(new_peer(), .rows = 1);
	struct {
		struct moe_call call;
		uint64_t option;
	} newer = { problem->call, 0 };

	newer.call.size = sizeof newer;
	problem_upload(problem);
	assert_ok(moe_run(problem->peer->client, &newer.call, &err));
	problem_check_rows(problem, 1);
	newer.option = 1;
	assert_fails(moe_run(problem->peer->client, &newer.call, &err), -ENOTSUP, "does not know the option");
}
END_TEST

static int memfd_of(size_t size, int seals)
{
	int fd = memfd_create("test", MFD_ALLOW_SEALING);

	ck_assert(ftruncate(fd, (off_t)size) == 0 && fcntl(fd, F_ADD_SEALS, seals) == 0);
	return fd;
}

START_TEST(a_clients_own_memfd_is_shared)
{
	serve();
	struct problem *problem = new_problem(new_peer(), .rows = 2);
	struct moe_call *call = &problem->call;
	int fd = memfd_of(problem->size, F_SEAL_SHRINK);

	assert_ok(moe_buffer_wrap_memfd(problem->peer->client, fd, &problem->buffer, &err));
	close(fd);
	ck_assert_uint_eq(moe_buffer_size(problem->buffer), problem->size);
	call->x.buffer = call->y.buffer = call->ids.buffer = call->weights.buffer = problem->buffer;
	problem_solve(problem);
}
END_TEST

START_TEST(a_bad_buffer_is_refused_by_name)
{
	serve();
	struct moe_client *client = new_peer()->client;
	struct moe_buffer *buffer;
	struct moe_event *event;
	char byte;

	assert_fails(moe_buffer_wrap_memfd(client, memfd_of(64, F_SEAL_GROW), &buffer, &err), -EINVAL, "F_SEAL_SHRINK");
	assert_fails(moe_buffer_wrap_memfd(client, memfd_of(0, F_SEAL_SHRINK), &buffer, &err), -EINVAL, "empty");
	assert_fails(moe_buffer_wrap_memfd(client, memfd_of(64, F_SEAL_SHRINK | F_SEAL_WRITE), &buffer, &err), -EPERM,
		     "writing");
	assert_fails(moe_buffer_wrap_memfd(client, open("/dev/zero", O_RDWR), &buffer, &err), -EINVAL, "not a memfd");
	assert_fails(moe_buffer_wrap_memfd(client, -1, &buffer, &err), -EBADF, "descriptor -1");
	assert_fails(moe_buffer_create(client, MOE_BUFFER_HOST, 0, &buffer, &err), -EINVAL, "empty");
	assert_fails(moe_buffer_create(client, MOE_BUFFER_HOST, SIZE_MAX, &buffer, &err), -ENOSPC,
		     "--max-host-buffer-mib");
	assert_fails(moe_buffer_create(client, 9, 64, &buffer, &err), -ENOTSUP, "kind of buffer 9");
	assert_fails(moe_buffer_create(client, MOE_BUFFER_CUDA_VMM, 64, &buffer, &err), -ENOTSUP, "runs on the CPU");
	assert_fails(moe_event_create(client, &event, &err), -ENOTSUP, "runs on the CPU");
	ck_assert_double_eq(statistic("buffers"), 0);

	assert_ok(moe_buffer_create(client, MOE_BUFFER_HOST, 64, &buffer, &err));
	assert_fails(moe_buffer_read(buffer, 64, &byte, 1, &err), -ERANGE, "do not fit");
}
END_TEST

static void ignore(int signal)
{
}

START_TEST(a_wait_that_ends_early_leaves_the_request_in_flight)
{
	serve();
	struct problem *problem = new_problem(new_peer(), .rows = 2);
	const struct itimerval often = { { 0, 5000 }, { 0, 5000 } };

	assert_ok(moe_request_create(problem->peer->client, &problem->call, &problem->request, &err));
	assert_fails(moe_wait(problem->request, MOE_FOREVER, &err), -EINVAL, "not been submitted");
	pause_daemon();
	problem_submit(problem);
	assert_fails(moe_wait(problem->request, MOE_NO_WAIT, &err), -ETIMEDOUT, "in time");
	assert_fails(moe_wait(problem->request, 5, &err), -ETIMEDOUT, "in time");
	assert_fails(moe_submit(problem->request, &err), -EBUSY, "in flight");
	ck_assert_ptr_null(moe_request_result(problem->request));

	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = ignore }, NULL);
	setitimer(ITIMER_REAL, &often, NULL);
	int r = moe_wait(problem->request, MOE_FOREVER, &err);
	setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL);
	ck_assert_int_eq(r, -EINTR);

	resume_daemon();
	problem_check(problem);
	problem_upload(problem);
	assert_ok(moe_submit(problem->request, &err));
	problem_check(problem);
}
END_TEST

START_TEST(a_buffer_that_comes_too_late_is_given_back)
{
	const struct moe_connect_options options = { sizeof options, 1000 };
	struct moe_client *client;
	struct moe_buffer *buffer;
	struct pollfd readable = { .events = POLLIN };

	serve();
	while (moe_connect(daemon_under_test.socket, &options, &client, &err) < 0)
		ck_assert_int_eq(err.code, -ETIMEDOUT);
	pause_daemon();
	assert_fails(moe_buffer_create(client, MOE_BUFFER_HOST, 64, &buffer, &err), -ETIMEDOUT, "in time");
	resume_daemon();
	readable.fd = moe_fd(client, &err);
	ck_assert_int_eq(poll(&readable, 1, -1), 1);
	ck_assert_double_eq(statistic("buffers"), 1);
	assert_ok(moe_dispatch(client, &err));
	await_statistic("buffers", 0);
	moe_disconnect(client);
}
END_TEST

START_TEST(an_event_loop_can_poll_the_descriptor)
{
	serve();
	struct problem *problem = new_problem(new_peer(), .rows = 2);
	struct pollfd readable = { moe_fd(problem->peer->client, &err), POLLIN };

	problem_submit(problem);
	while (!moe_request_result(problem->request)) {
		ck_assert_int_eq(poll(&readable, 1, -1), 1);
		assert_ok(moe_dispatch(problem->peer->client, &err));
	}
	problem_check_rows(problem, 2);
}
END_TEST

START_TEST(the_descriptor_tells_of_a_reply_that_another_call_took_in)
{
	serve();
	struct problem *problem = new_problem(new_peer(), .rows = 2);
	struct pollfd readable = { moe_fd(problem->peer->client, &err), POLLIN };

	problem_solve(problem);
	ck_assert_int_eq(poll(&readable, 1, 0), 1);
	assert_ok(moe_dispatch(problem->peer->client, &err));
	ck_assert_int_eq(poll(&readable, 1, 0), 0);
}
END_TEST

START_TEST(a_release_that_timed_out_can_be_tried_again)
{
	const struct moe_connect_options options = { sizeof options, 500 };
	struct moe_client *client;
	struct moe_buffer *buffer;

	serve();
	while (moe_connect(daemon_under_test.socket, &options, &client, &err) < 0)
		ck_assert_int_eq(err.code, -ETIMEDOUT);
	while (moe_buffer_create(client, MOE_BUFFER_HOST, 64, &buffer, &err) < 0)
		ck_assert_int_eq(err.code, -ETIMEDOUT);
	pause_daemon();
	assert_fails(moe_buffer_release(buffer, &err), -ETIMEDOUT, "in time");
	resume_daemon();
	while (moe_buffer_release(buffer, &err) < 0)
		ck_assert_int_eq(err.code, -ETIMEDOUT);
	ck_assert_double_eq(statistic("buffers"), 0);
	moe_disconnect(client);
}
END_TEST

static void *run_many_times(void *argument)
{
	struct problem *problem = argument;
	int r = 0;

	for (int i = 0; i < 300 && r == 0; i++)
		r = moe_run(problem->peer->client, &problem->call, NULL) ?: moe_dispatch(problem->peer->client, NULL);
	return r == 0 ? problem : NULL;
}

START_TEST(threads_share_a_connection)
{
	struct problem *problems[6];
	pthread_t threads[6];
	void *result;

	serve();
	struct peer *peer = new_peer();
	for (int i = 0; i < 6; i++)
		problem_upload(problems[i] = new_problem(peer, .rows = 1 + i, .layer = i % 2));
	for (int i = 0; i < 6; i++)
		ck_assert_int_eq(pthread_create(&threads[i], NULL, run_many_times, problems[i]), 0);
	for (int i = 0; i < 6; i++) {
		pthread_join(threads[i], &result);
		ck_assert_ptr_nonnull(result);
		problem_check_rows(problems[i], 1 + i);
	}
	ck_assert_double_eq(statistic("requests_completed"), 6 * 300);
}
END_TEST

START_TEST(a_forked_child_is_refused_and_harms_nothing)
{
	serve();
	struct problem *problem = new_problem(new_peer(), .rows = 1);
	int status;

	problem_submit(problem);
	pid_t child = fork();
	if (child == 0) {
		bool refused = moe_run(problem->peer->client, &problem->call, &err) == -ECHILD &&
			       strstr(err.message, "fork") && moe_wait(problem->request, MOE_FOREVER, &err) == -ECHILD;

		moe_disconnect(problem->peer->client);
		_exit(!refused);
	}
	ck_assert(waitpid(child, &status, 0) == child && status == 0);
	problem_check(problem);
	problem_solve(problem);
}
END_TEST

START_TEST(a_dead_daemon_is_an_error_and_not_a_hang)
{
	serve();
	struct problem *problem = new_problem(new_peer(), .rows = 1);
	struct moe_client *client;

	pause_daemon();
	problem_submit(problem);
	kill(daemon_under_test.pid, SIGKILL);
	assert_fails(moe_wait(problem->request, MOE_FOREVER, &err), -ECONNRESET, "lost the daemon");
	assert_fails(moe_submit(problem->request, &err), -ECONNRESET, "lost the daemon");
	ck_assert_int_eq(daemon_exit_status(), 128 + SIGKILL);
	assert_fails(moe_connect(daemon_under_test.socket, NULL, &client, &err), -ENOENT, "is moed running?");
}
END_TEST

void add_library_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "library");

	tcase_add_test(tests, public_structs_keep_their_layout);
	tcase_add_test(tests, a_model_describes_its_layers);
	tcase_add_test(tests, a_bad_call_is_refused_by_name);
	tcase_add_test(tests, a_newer_struct_works_unless_it_asks_for_more);
	tcase_add_test(tests, a_clients_own_memfd_is_shared);
	tcase_add_test(tests, a_bad_buffer_is_refused_by_name);
	tcase_add_test(tests, a_wait_that_ends_early_leaves_the_request_in_flight);
	tcase_add_test(tests, a_buffer_that_comes_too_late_is_given_back);
	tcase_add_test(tests, an_event_loop_can_poll_the_descriptor);
	tcase_add_test(tests, the_descriptor_tells_of_a_reply_that_another_call_took_in);
	tcase_add_test(tests, a_release_that_timed_out_can_be_tried_again);
	tcase_add_test(tests, threads_share_a_connection);
	tcase_add_test(tests, a_forked_child_is_refused_and_harms_nothing);
	tcase_add_test(tests, a_dead_daemon_is_an_error_and_not_a_hang);
}
