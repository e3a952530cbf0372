#include "tests/e2e/stream.h"

#include <unistd.h>

void use_gpu(CUdevice gpu)
{
	CUcontext context;

	assert_ok(cuda_driver_load((struct error *)&err));
	assert_cuda(DevicePrimaryCtxRetain, &context, gpu);
	assert_cuda(CtxSetCurrent, context);
}

struct streamer *new_streamer(struct peer *peer)
{
	struct streamer *streamer = scratch(sizeof *streamer);

	streamer->peer = peer;
	assert_ok(moe_mailbox_open(peer->client, &streamer->mailbox, &err));
	assert_cuda(StreamCreate, &streamer->stream, CU_STREAM_NON_BLOCKING);
	return streamer;
}

uint32_t prepare_call(struct streamer *streamer, const struct moe_call *call)
{
	uint32_t id;

	assert_ok(moe_prepare(streamer->mailbox, call, &id, &err));
	return id;
}

void enqueue_and_join(struct streamer *streamer, uint32_t id)
{
	assert_ok(moe_enqueue(streamer->mailbox, id, streamer->stream, &err));
	assert_ok(moe_join(streamer->mailbox, streamer->stream, &err));
}

void begin_capture(struct streamer *streamer)
{
	assert_cuda(StreamBeginCapture, streamer->stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
}

CUgraphExec end_capture(struct streamer *streamer)
{
	CUgraphExec executable;
	CUgraph graph;

	assert_cuda(StreamEndCapture, streamer->stream, &graph);
	assert_cuda(GraphInstantiateWithFlags, &executable, graph, 0);
	assert_cuda(GraphDestroy, graph);
	return executable;
}

int finish_step(struct streamer *streamer)
{
	assert_cuda(StreamSynchronize, streamer->stream);
	return moe_mailbox_check(streamer->mailbox, &err);
}

void *pinned_memory(size_t size)
{
	void *memory;

	assert_cuda(MemHostAlloc, &memory, size, CU_MEMHOSTALLOC_DEVICEMAP);
	return memset(memory, 0, size);
}

atomic_uint *hold_stream(CUstream stream)
{
	atomic_uint *flag = pinned_memory(sizeof *flag);

	assert_cuda(StreamWaitValue32, stream, (CUdeviceptr)flag, 1, CU_STREAM_WAIT_VALUE_GEQ);
	return flag;
}

atomic_uint *mark_stream(CUstream stream)
{
	atomic_uint *flag = pinned_memory(sizeof *flag);
	CUstreamBatchMemOpParams write = { .writeValue = { CU_STREAM_MEM_OP_WRITE_VALUE_32, (CUdeviceptr)flag,
							   .value = 1 } };

	assert_cuda(StreamBatchMemOp, stream, 1, &write, 0);
	return flag;
}

void await_flag(const atomic_uint *flag)
{
	while (!*flag) /* bounded by the test's timeout */
		usleep(100);
}

void assert_same_as_socket(struct streamer *streamer, struct problem *problem)
{
	problem_upload(problem);
	assert_ok(moe_run(problem->peer->client, &problem->call, &err));
	const uint8_t *expected = problem_snapshot(problem);

	problem_upload(problem);
	enqueue_and_join(streamer, prepare_call(streamer, &problem->call));
	assert_ok(finish_step(streamer));
	ck_assert_mem_eq(problem_snapshot(problem), expected, problem->size);
}

void assert_launch_same_as_socket(struct streamer *streamer, struct problem *problem, uint32_t id, uint32_t rows)
{
	struct moe_call first = problem->call;
	struct moe_adapter_range ranges[16];

	ck_assert_uint_le(first.n_adapter_ranges, ARRAY_SIZE(ranges));
	for (uint32_t i = 0; i < first.n_adapter_ranges; i++) {
		ranges[i] = first.adapter_ranges[i];
		ranges[i].first_row = MIN(ranges[i].first_row, rows);
		ranges[i].rows = MIN(ranges[i].rows, rows - ranges[i].first_row);
	}
	first.adapter_ranges = ranges;
	first.rows = rows;
	problem_upload(problem);

	char *own = memcpy(pinned_memory(problem->size), problem_snapshot(problem), problem->size);
	const struct moe_arguments arguments = {
		sizeof arguments,	rows,
		own + first.x.offset,	first.y.buffer ? own + first.y.offset : NULL,
		own + first.ids.offset, own + first.weights.offset,
	};

	assert_ok(moe_run(problem->peer->client, &first, &err));
	const uint8_t *expected = problem_snapshot(problem);
	assert_ok(moe_buffer_write(problem->buffer, 0, scratch(problem->size), problem->size, &err));
	assert_ok(moe_launch(streamer->mailbox, id, &arguments, streamer->stream, &err));
	assert_ok(finish_step(streamer));
	ck_assert_mem_eq(own, expected, problem->size);
}
