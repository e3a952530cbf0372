/* What libmoe accepts and refuses for a mailbox. */
#include <sys/wait.h>
#include <unistd.h>

#include "tests/e2e/stream.h"

static void assert_every_call_works(struct streamer *streamer)
{
	static const struct problem_spec specs[] = {
		{ MOE_OP_LAYER, .rows = 3, .x = MOE_BF16, .padding = 3 },
		{ MOE_OP_EXPERTS, .layer = 1, .rows = 2, .top_k = 2, .y = MOE_F16, .ids = MOE_I64, .padding = 1 },
		{ MOE_OP_ROUTE, .rows = 2 },
		{ MOE_OP_LAYER, .rows = 0 },
	};
	struct moe_adapter_range range = { .first_row = 1, .rows = 1 };

	assert_ok(moe_adapter_open(streamer->peer->model, "0", &range.adapter, &err));
	for (size_t i = 0; i < ARRAY_SIZE(specs); i++) {
		struct problem_spec spec = specs[i];

		spec.kind = buffer_kind((int)i + 2);
		struct problem *problem = problem_create(streamer->peer, spec);
		if (spec.op == MOE_OP_EXPERTS) {
			problem->call.adapter_ranges = &range;
			problem->call.n_adapter_ranges = 1;
			problem->call.priority = MOE_PRIORITY_HIGH;
		}
		assert_same_as_socket(streamer, problem);
	}
}

/* The second time, a daemon on a GPU has its experts on the CPU. */
START_TEST(every_operation_gives_the_bits_of_the_socket)
{
	placement = _i ? "rest=cpu" : NULL;
	serve_with(SHAPE_OF_MOST, "bf16", 1, (const char *[]){ NULL });
	use_gpu(0);
	assert_every_call_works(new_streamer(new_peer()));
}
END_TEST

/* The second time, the stream posts by a host function. */
START_TEST(a_launch_runs_the_first_rows_of_tensors_in_any_memory)
{
	serve_with(SHAPE_OF_MOST, "bf16", 1, (const char *[]){ NULL });
	if (_i)
		setenv("GPUSIM_FAIL", "cuStreamWaitValue64:1:801", 1);
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	struct moe_adapter_range range = { .first_row = 2, .rows = 2 };

	assert_ok(moe_adapter_open(streamer->peer->model, "0", &range.adapter, &err));
	for (enum moe_op op = MOE_OP_EXPERTS; op <= MOE_OP_ROUTE; op++) {
		struct problem *problem = new_problem(streamer->peer, op, .rows = 4, .kind = buffer_kind((int)op));

		problem->call.adapter_ranges = &range;
		problem->call.n_adapter_ranges = 1;
		const uint32_t id = prepare_call(streamer, &problem->call);
		for (uint32_t rows = 0; rows <= 4; rows += rows == 1 ? 2 : 1)
			assert_launch_same_as_socket(streamer, problem, id, rows);
	}
}
END_TEST

START_TEST(bad_arguments_are_refused)
{
	serve();
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	const uint32_t dense = prepare_call(streamer, &new_problem(streamer->peer, MOE_OP_ROUTE, .rows = 2)->call);
	const uint32_t padded = prepare_call(streamer, &new_problem(streamer->peer, .rows = 2, .padding = 1)->call);
	char *own = pinned_memory(sizeof(float[2][HIDDEN]));

#define launch(id, ...)                                                                                                \
	moe_launch(streamer->mailbox, id, &(struct moe_arguments){ sizeof(struct moe_arguments), __VA_ARGS__ },        \
		   streamer->stream, &err)
	assert_fails(launch(dense, .rows = 3), -ERANGE, "3 rows are more than the 2");
	assert_fails(launch(dense, .rows = 1, .y = own), -EINVAL, "y: it has an address, but");
	assert_fails(launch(dense, .rows = 1, .x = own + 2), -EINVAL, "x: its address is not aligned for F32");
	assert_fails(launch(padded, .rows = 1, .x = own), -EINVAL, "dense rows");
	assert_ok(launch(dense, .rows = 2, .x = own, .token_ids = own));
#undef launch
	assert_ok(finish_step(streamer));
}
END_TEST

/* The call fails, so only the stream writes y. */
START_TEST(the_stream_fills_the_rows_of_y_and_nothing_else)
{
	serve();
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_operator());
	struct problem *problem =
		new_problem(streamer->peer, .rows = 3, .y = MOE_BF16, .padding = 5, .kind = buffer_kind(2));
	const struct moe_tensor *y = &problem->call.y;
	const uint32_t id = prepare_call(streamer, &problem->call);
	uint8_t *expected = scratch(problem->size);

	assert_ok(moe_unload(streamer->peer->client, SOURCE(basename(model_folder)), NULL, &err));
	enqueue_and_join(streamer, id);
	assert_fails(finish_step(streamer), -ESTALE, "");
	for (size_t row = 0; row < 3; row++)
		memset(expected + y->offset + row * y->row_stride * sizeof(uint16_t), 0xff, HIDDEN * sizeof(uint16_t));
	ck_assert_mem_eq(problem_snapshot(problem), expected, problem->size);
}
END_TEST

START_TEST(a_client_on_another_gpu_needs_host_buffers)
{
	uint32_t id;

	serve();
	setenv("GPUSIM_DEVICES", "2", 1);
	use_gpu(1);
	struct streamer *streamer = new_streamer(new_peer());
	struct problem *on_gpu = new_problem(streamer->peer, .rows = 1, .kind = MOE_BUFFER_CUDA_VMM);

	assert_fails(moe_prepare(streamer->mailbox, &on_gpu->call, &id, &err), -ENODEV, "use a host buffer");
	assert_same_as_socket(streamer, new_problem(streamer->peer, .rows = 1));
}
END_TEST

START_TEST(bad_calls_are_refused)
{
	uint32_t id;

	serve();
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	struct problem *problem = new_problem(streamer->peer, .op = MOE_OP_EXPERTS, .rows = 2);
	struct moe_mailbox *mailbox = streamer->mailbox;
	struct moe_call call = problem->call;

	call.layer = 9;
	assert_fails(moe_prepare(mailbox, &call, &id, &err), -ENOENT, "layer");
	call = problem->call;
	call.y = call.x;
	assert_fails(moe_prepare(mailbox, &call, &id, &err), -EINVAL, "y overlaps x");
	call = problem->call;
	call.ids.offset = call.y.offset + sizeof(float) * (2 * HIDDEN - 1);
	assert_fails(moe_prepare(mailbox, &call, &id, &err), -EINVAL, "y overlaps ids");
	call = new_problem(new_peer(), .rows = 1)->call;
	assert_fails(moe_prepare(mailbox, &call, &id, &err), -EINVAL, "another connection");

	const uint32_t unknown[] = { 0, 1, UINT32_MAX };
	for (size_t i = 0; i < ARRAY_SIZE(unknown); i++)
		assert_fails(moe_enqueue(mailbox, unknown[i], streamer->stream, &err), -EINVAL, "no prepared call");
	assert_same_as_socket(streamer, problem);
}
END_TEST

START_TEST(libmoe_unregisters_only_the_buffers_that_it_has_registered)
{
	const bool is_ours = _i;
	CUdeviceptr address;

	serve();
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	struct problem *problem = new_problem(streamer->peer, .rows = 1);
	void *data = moe_buffer_data(problem->buffer);

	if (is_ours)
		assert_cuda(MemHostRegister, data, problem->size, CU_MEMHOSTREGISTER_DEVICEMAP);
	assert_same_as_socket(streamer, problem);
	moe_mailbox_close(streamer->mailbox);
	assert_cuda(MemHostGetDevicePointer, &address, data, 0);
	assert_ok(moe_buffer_release(problem->buffer, &err));
	ck_assert_int_eq(cu.MemHostGetDevicePointer(&address, data, 0) == CUDA_SUCCESS, is_ours);
}
END_TEST

/* More attempts fail than a connection may have mailboxes, so one that was left behind would show. */
START_TEST(opening_says_what_is_missing)
{
	struct moe_mailbox *mailbox;

	serve();
	struct peer *peer = new_peer();
	assert_fails(moe_mailbox_open(peer->client, &mailbox, &err), -ENODEV, "cudaSetDevice()");

	use_gpu(0);
	setenv("GPUSIM_FAIL", "cuStreamBeginCapture:1:801", 1);
	for (int i = 0; i < 20; i++)
		assert_fails(moe_mailbox_open(peer->client, &mailbox, &err), -EIO,
			     "nor by a host function: cuStreamBeginCapture");
	unsetenv("GPUSIM_FAIL");
	for (int i = 0; i < 20; i++)
		moe_mailbox_close(new_streamer(peer)->mailbox);
}
END_TEST

START_TEST(a_forked_child_cannot_use_or_end_the_mailbox)
{
	int status;

	serve();
	use_gpu(0);
	struct streamer *streamer = new_streamer(new_peer());
	struct problem *problem = new_problem(streamer->peer, .rows = 1);
	const uint32_t id = prepare_call(streamer, &problem->call);

	const pid_t child = fork();
	if (child == 0) {
		const bool is_refused = moe_enqueue(streamer->mailbox, id, streamer->stream, NULL) == -ECHILD &&
					moe_mailbox_check(streamer->mailbox, NULL) == -ECHILD;

		moe_disconnect(streamer->peer->client);
		_exit(!is_refused);
	}
	ck_assert(waitpid(child, &status, 0) == child && status == 0);
	assert_same_as_socket(streamer, problem);
}
END_TEST

void add_stream_library_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "library");
	const bool on_gpu = strcmp(device, "cpu") != 0;

	tcase_add_loop_test(tests, every_operation_gives_the_bits_of_the_socket, 0, 1 + on_gpu);
	tcase_add_loop_test(tests, a_launch_runs_the_first_rows_of_tensors_in_any_memory, 0, 2 - on_gpu);
	tcase_add_test(tests, the_stream_fills_the_rows_of_y_and_nothing_else);
	if (on_gpu) {
		tcase_add_test(tests, a_client_on_another_gpu_needs_host_buffers);
		return; /* The rest never reach the daemon's device. */
	}
	tcase_add_test(tests, bad_calls_are_refused);
	tcase_add_test(tests, bad_arguments_are_refused);
	tcase_add_loop_test(tests, libmoe_unregisters_only_the_buffers_that_it_has_registered, 0, 2);
	tcase_add_test(tests, opening_says_what_is_missing);
	tcase_add_test(tests, a_forked_child_cannot_use_or_end_the_mailbox);
}
