/* Device buffers, events and driver failures, on the stand-in driver. It reads its GPUSIM_ settings when a process
 * loads it, so one that is unset again after serve() affects the daemon alone. */
#include <signal.h>
#include <unistd.h>

#include "kernels/cuda/device.h"
#include "tests/e2e/stream.h"
#include "tests/e2e/wire.h"

#define serve_on_driver(setting, value, ...)                                                                           \
	do {                                                                                                           \
		setenv(setting, value, 1);                                                                             \
		serve(__VA_ARGS__);                                                                                    \
		unsetenv(setting);                                                                                     \
	} while (0)

static void move_into(struct problem *problem, CUdeviceptr address)
{
	struct moe_call *call = &problem->call;

	assert_ok(moe_buffer_wrap_cuda(problem->peer->client, (void *)address, problem->size, &problem->buffer, &err));
	call->x.buffer = call->y.buffer = call->ids.buffer = call->weights.buffer = problem->buffer;
}

START_TEST(two_buffers_in_one_allocation_keep_their_own_bytes)
{
	enum {
		HALF = 16 << 10
	};
	CUdeviceptr base;
	struct moe_buffer *buffer;

	serve();
	use_gpu(0);
	struct problem *first = new_problem(new_peer(), .rows = 5), *second = new_problem(first->peer, .rows = 6);

	assert_cuda(MemAlloc, &base, (size_t)2 * HALF);
	move_into(first, base);
	move_into(second, base + HALF);
	problem_submit(first);
	problem_submit(second);
	problem_check(first);
	problem_check(second);
	assert_ok(moe_buffer_release(first->buffer, &err));
	problem_solve(second);
	assert_fails(moe_buffer_wrap_cuda(first->peer->client, (void *)(base + HALF), HALF + 1, &buffer, &err), -ERANGE,
		     "do not fit an allocation");
}
END_TEST

START_TEST(memory_that_cannot_be_exported_names_the_remedy)
{
	serve();
	struct problem *problem = new_problem(new_peer(), .rows = 1, .kind = MOE_BUFFER_CUDA_VMM);
	void *pointers[] = { moe_buffer_data(problem->buffer), problem };
	struct moe_buffer *buffer;

	for (size_t i = 0; i < ARRAY_SIZE(pointers); i++)
		assert_fails(moe_buffer_wrap_cuda(problem->peer->client, pointers[i], 8, &buffer, &err), -ENOTSUP,
			     "copy it into a MOE_BUFFER_CUDA_VMM buffer");
	problem_solve(problem);
}
END_TEST

/* A stream that stands still until *flag is set. */
static CUstream held_stream(volatile uint32_t **ret_flag)
{
	CUdeviceptr address;
	CUstream stream;
	void *flag;

	assert_cuda(MemHostAlloc, &flag, sizeof(uint32_t), CU_MEMHOSTALLOC_DEVICEMAP);
	*ret_flag = flag;
	**ret_flag = 0;
	assert_cuda(MemHostGetDevicePointer, &address, flag, 0);
	assert_cuda(StreamCreate, &stream, CU_STREAM_NON_BLOCKING);
	assert_cuda(StreamWaitValue32, stream, address, 1, CU_STREAM_WAIT_VALUE_GEQ);
	return stream;
}

START_TEST(a_request_waits_for_its_event_and_nobody_waits_for_it)
{
	volatile uint32_t *flag;
	void *input;

	serve("--input-timeout-ms", "1000000");
	use_gpu(0);
	struct problem *late =
		new_problem(new_peer(), .rows = 2, .kind = _i ? MOE_BUFFER_CUDA_VMM : MOE_BUFFER_CUDA_IPC);
	size_t size = sizeof(float) * 2 * HIDDEN;

	/* The buffer holds zeros, and the real input is behind the held stream. */
	assert_ok(moe_event_create(late->peer->client, &late->call.ready, &err));
	assert_cuda(MemHostAlloc, &input, size, 0);
	memcpy(input, late->x, size);
	CUstream stream = held_stream(&flag);
	assert_cuda(MemcpyHtoDAsync, (CUdeviceptr)moe_buffer_data(late->buffer), input, size, stream);
	assert_ok(moe_event_record(late->call.ready, stream, &err));
	assert_ok(moe_request_create(late->peer->client, &late->call, &late->request, &err));
	assert_ok(moe_submit(late->request, &err));

	await_statistic("requests_in_flight", 1);
	assert_daemon_works();
	assert_fails(moe_wait(late->request, MOE_NO_WAIT, &err), -ETIMEDOUT, "in time");
	*flag = 1;
	assert_ok(moe_wait(late->request, MOE_FOREVER, &err));
	problem_check_rows(late, 2);
	problem_solve(late); /* the event has fired already */
	assert_ok(moe_event_release(late->call.ready, &err));
}
END_TEST

/* By the daemon's limit, or by its own deadline. */
START_TEST(a_request_whose_event_never_fires_expires)
{
	volatile uint32_t *flag;

	serve("--input-timeout-ms", _i ? "1000000" : "20");
	use_gpu(0);
	struct problem *problem = new_problem(new_peer(), .rows = 1);

	assert_ok(moe_event_create(problem->peer->client, &problem->call.ready, &err));
	assert_ok(moe_event_record(problem->call.ready, held_stream(&flag), &err));
	problem->call.deadline_us = _i ? 20000 : 0;
	problem_submit(problem);
	assert_fails(moe_wait(problem->request, MOE_FOREVER, &err), -ETIME,
		     _i ? "the deadline passed" : "had not fired after 20 ms");
	ck_assert_int_eq(moe_error_reason(&err), _i ? MOE_REASON_DEADLINE : MOE_REASON_LATE_INPUT);
	*flag = 1;
	assert_daemon_works();
}
END_TEST

START_TEST(a_capturing_stream_is_refused)
{
	struct moe_event *event;
	CUstream stream;

	serve();
	use_gpu(0);
	assert_ok(moe_event_create(new_peer()->client, &event, &err));
	assert_cuda(StreamCreate, &stream, CU_STREAM_NON_BLOCKING);
	assert_cuda(StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
	assert_fails(moe_event_record(event, stream, &err), -ENOTSUP, "capturing");
	assert_cuda(StreamEndCapture, stream, &(CUgraph){ NULL });
}
END_TEST

START_TEST(stale_and_false_handles_fail_only_their_command)
{
	Moe__AddEvent event = MOE__ADD_EVENT__INIT;
	Moe__CudaIpc ipc = MOE__CUDA_IPC__INIT;
	uint8_t uuid[16], zeros[64] = { 0 };
	CUipcEventHandle event_handle;
	CUipcMemHandle memory_handle;
	CUdeviceptr base;
	CUevent gone;

	serve();
	use_gpu(0);
	memcpy(uuid, wire_open()->gpu_uuids[0].data, sizeof uuid);
	event.gpu_uuid = ipc.gpu_uuid = (ProtobufCBinaryData){ sizeof uuid, uuid };
	Moe__Command *add_event = COMMAND(ADD_EVENT, add_event, &event),
		     *add_buffer = ADD_BUFFER(CUDA_IPC, cuda_ipc, &ipc);
	ipc.size = 64;

	event.handle = ipc.handle = (ProtobufCBinaryData){ 63, zeros };
	assert_fails(wire_call(add_event), -EINVAL, "not 63");
	assert_fails(wire_call(add_buffer), -EINVAL, "not 63");
	event.handle.len = ipc.handle.len = 64;
	ck_assert(wire_call(add_event) < 0 && strstr(err.message, "cuIpcOpenEventHandle"));
	ck_assert(wire_call(add_buffer) < 0 && strstr(err.message, "cuIpcOpenMemHandle"));

	assert_cuda(EventCreate, &gone, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
	assert_cuda(IpcGetEventHandle, &event_handle, gone);
	assert_cuda(EventDestroy, gone);
	event.handle.data = (uint8_t *)&event_handle;
	ck_assert(wire_call(add_event) < 0 && strstr(err.message, "cuIpcOpenEventHandle"));

	assert_cuda(MemAlloc, &base, 2 << 20);
	assert_cuda(IpcGetMemHandle, &memory_handle, base);
	ipc.handle.data = (uint8_t *)&memory_handle;
	ipc.offset = (2 << 20) - 63;
	ck_assert_int_eq(wire_call(add_buffer), -ERANGE);
	ipc.offset = UINT64_MAX - 31;
	ck_assert_int_eq(wire_call(add_buffer), -ERANGE);
	ipc.offset = 0;
	assert_ok(wire_call(add_buffer));

	uuid[0] ^= 1;
	assert_fails(wire_call(add_buffer), -ENODEV, ", and the daemon on GPU-");
	assert_daemon_works();
}
END_TEST

START_TEST(a_client_on_another_gpu_is_told_both_uuids)
{
	struct moe_buffer *buffer;

	serve_on_driver("GPUSIM_UUID", "7");
	assert_fails(moe_buffer_create(new_peer()->client, MOE_BUFFER_CUDA_IPC, 64, &buffer, &err), -ENODEV,
		     "the daemon is on GPU-");
	const char *first = strstr(err.message, "GPU-"), *second = strstr(first + 1, "GPU-");
	ck_assert(second && strncmp(first, second, 40) != 0);
	assert_daemon_works();
}
END_TEST

START_TEST(cuda_ipc_can_be_turned_off)
{
	struct moe_buffer *buffer;
	struct moe_event *event;

	serve("--no-cuda-ipc");
	struct peer *peer = new_peer();
	assert_fails(moe_buffer_create(peer->client, MOE_BUFFER_CUDA_IPC, 64, &buffer, &err), -ENOTSUP, "turned off");
	assert_fails(moe_event_create(peer->client, &event, &err), -ENOTSUP, "turned off");
	ck_assert_uint_eq(wire_open()->features & (MOE_FEATURE_CUDA_IPC | MOE_FEATURE_CUDA_VMM), MOE_FEATURE_CUDA_VMM);
	problem_solve(new_problem(peer, .rows = 2, .kind = MOE_BUFFER_CUDA_VMM));
}
END_TEST

START_TEST(a_close_that_hangs_in_the_driver_holds_up_nobody)
{
	serve_on_driver("GPUSIM_HANG", "cuIpcCloseMemHandle");

	for (int i = 0; i < 6; i++) /* more than the thread pool has threads */
		kill_a_busy_client(MOE_BUFFER_CUDA_IPC);
	await_statistic("clients", 1);
	ck_assert_double_eq(statistic("buffers"), 6);
	problem_solve(new_problem(new_peer(), .rows = 2, .kind = MOE_BUFFER_CUDA_VMM));
	kill(daemon_under_test.pid, SIGKILL);
	ck_assert_int_eq(daemon_exit_status(), 128 + SIGKILL);
}
END_TEST

START_TEST(a_lost_device_answers_every_request_and_ends_the_daemon)
{
	serve_on_driver("GPUSIM_FAIL", "cuEventQuery:1:700", "--max-batch-tokens", "1");
	struct moe_request *queued = start_endless_request(new_peer(), 0);
	struct problem *fatal = new_problem(new_peer(), .rows = 1);

	assert_ok(moe_event_create(fatal->peer->client, &fatal->call.ready, &err));
	problem_submit(fatal);
	assert_fails(moe_wait(fatal->request, MOE_FOREVER, &err), -ENOTRECOVERABLE, "700");
	assert_fails(moe_wait(queued, MOE_FOREVER, &err), -ENOTRECOVERABLE, "700");
	ck_assert_int_eq(daemon_exit_status(), 1);
}
END_TEST

START_TEST(without_a_gpu_only_auto_takes_the_cpu)
{
	struct test_daemon strict;

	setenv("GPUSIM_DEVICES", "0", 1);
	serve("--device", "auto");
	ck_assert_str_eq(moe_model_layer(new_peer()->model, 0)->device, "cpu");
	assert_fails(test_daemon_start(&strict, (const char *[]){ "--model", model_folder, "--device", "cuda", NULL },
				       (struct error *)&err),
		     -ECHILD, "exited with 1");
}
END_TEST

/* The rows lie across the border between two pieces. Then the driver refuses the last piece of another buffer. */
START_TEST(a_host_buffer_is_pinned_in_pieces)
{
	const size_t size = sizeof(float[3][HIDDEN]), offset = PINNED_PIECE_BYTES - size / 2;
	struct moe_buffer *buffer;

	serve_on_driver("GPUSIM_FAIL", "cuMemHostRegister:6:2");
	struct problem *problem = new_problem(new_peer(), .rows = 3);
	struct moe_call call = { sizeof call, MOE_OP_LAYER, problem->peer->model, .rows = 3 };

	problem_solve(problem);
	assert_ok(moe_buffer_create(problem->peer->client, MOE_BUFFER_HOST, PINNED_PIECE_BYTES + size, &buffer, &err));
	call.x = call.y = (struct moe_tensor){ buffer, offset, .dtype = MOE_F32 };
	memcpy((char *)moe_buffer_data(buffer) + offset, problem->x, size);
	assert_ok(moe_run(problem->peer->client, &call, &err));
	ck_assert_mem_eq((char *)moe_buffer_data(buffer) + offset, problem_snapshot(problem) + problem->call.y.offset,
			 size);
	assert_ok(moe_buffer_release(buffer, &err));

	assert_fails(moe_buffer_create(problem->peer->client, MOE_BUFFER_HOST, 3 * PINNED_PIECE_BYTES, &buffer, &err),
		     -ENOMEM, "cuMemHostRegister");
	ck_assert_double_eq(statistic("buffers"), 1);
	problem_solve(problem);
}
END_TEST

START_TEST(auto_takes_a_gpu_if_there_is_one)
{
	serve("--device", "auto");
	ck_assert_str_eq(moe_model_layer(new_peer()->model, 0)->device, "cuda:0");
}
END_TEST

static off_t size_of_file(int fd)
{
	return lseek(fd, 0, SEEK_END);
}

/* The model has no shared expert, so a stream waits for another only behind a batch that is still running. */
START_TEST(a_long_request_has_its_next_chunk_queued)
{
	char trace[] = "/tmp/moed-trace-XXXXXX";
	const int fd = mkstemp(trace);

	setenv("GPUSIM_TRACE", trace, 1);
	serve_shape("qwen3_moe:72,40,16,4", "bf16", "--max-batch-tokens", "2");
	unsetenv("GPUSIM_TRACE");
	struct problem *problem = new_problem(new_peer(), MOE_OP_EXPERTS, .rows = 12);
	const off_t before = size_of_file(fd);

	do
		problem_solve(problem);
	while (!placement && size_of_file(fd) == before); /* bounded by the test's timeout */
	ck_assert_uint_eq(moe_request_result(problem->request)->batches, 6);

	/* A failure waits for the chunk behind it, and is not undone by that, even if it is the last. */
	for (size_t row = 7; row < 12; row += 2) {
		const int64_t good = problem->ids[row * TOP_K];

		problem->ids[row * TOP_K] = EXPERTS;
		problem_submit(problem);
		assert_fails(moe_wait(problem->request, MOE_FOREVER, &err), -ERANGE, "names expert 16");
		problem->ids[row * TOP_K] = good;
	}
	ck_assert_double_eq(statistic("requests_in_flight"), 0);
	problem_solve(problem);
	ck_assert_int_eq(test_daemon_stop(&daemon_under_test), 0);
	daemon_under_test.pid = 0;
	unlink(trace);
	close(fd);
}
END_TEST

void add_cuda_tests(Suite *suite)
{
	TCase *tests = add_tests(suite, "cuda");

	tcase_add_test(tests, two_buffers_in_one_allocation_keep_their_own_bytes);
	tcase_add_test(tests, memory_that_cannot_be_exported_names_the_remedy);
	tcase_add_loop_test(tests, a_request_waits_for_its_event_and_nobody_waits_for_it, 0, 2);
	tcase_add_loop_test(tests, a_request_whose_event_never_fires_expires, 0, 2);
	tcase_add_test(tests, a_host_buffer_is_pinned_in_pieces);
	tcase_add_test(tests, a_capturing_stream_is_refused);
	tcase_add_test(tests, stale_and_false_handles_fail_only_their_command);
	tcase_add_test(tests, a_client_on_another_gpu_is_told_both_uuids);
	tcase_add_test(tests, cuda_ipc_can_be_turned_off);
	tcase_add_test(tests, a_close_that_hangs_in_the_driver_holds_up_nobody);
	tcase_add_test(tests, a_lost_device_answers_every_request_and_ends_the_daemon);
	tcase_add_test(tests, without_a_gpu_only_auto_takes_the_cpu);
	tcase_add_test(tests, auto_takes_a_gpu_if_there_is_one);
	tcase_add_test(tests, a_long_request_has_its_next_chunk_queued);
}
