/* What stream-ordered calls assume of the CUDA driver. */
#include "tests/bundle/contract_graphs.h"

#include <sys/mman.h>
#include <unistd.h>

#include "common/util.h"

static void begin_capture(void)
{
	OK(cu.StreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
}

static CUgraphExec end_capture(void)
{
	CUgraphExec executable;
	CUgraph graph;

	OK(cu.StreamEndCapture(stream, &graph));
	OK(cu.GraphInstantiateWithFlags(&executable, graph, 0));
	OK(cu.GraphDestroy(graph));
	return executable;
}

START_TEST(a_capture_runs_nothing_and_cannot_be_waited_for)
{
	CUstreamCaptureStatus status;
	CUgraph graph;

	gpu_start();
	CUdeviceptr words = device_alloc(WORDS_BYTES);
	put_words(words, 0);
	add_words(words, 0);
	begin_capture();
	add_words(words, 5);
	OK(cu.StreamIsCapturing(stream, &status));
	CUgraphExec add_five = end_capture();
	ck_assert_int_eq(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
	expect_words(words, 0);
	OK(cu.GraphLaunch(add_five, stream));
	OK(cu.GraphLaunch(add_five, stream));
	expect_words(words, 10);

	begin_capture();
	const CUresult waited = cu.StreamSynchronize(stream);
	REFUSED(cu.StreamEndCapture(stream, &graph));
	REFUSED(waited);
}
END_TEST

/* The words of a mailbox, in a registered memfd. The gate is DONE and DEAD together. */
enum {
	DONE = WORDS,
	DEAD,
	REQUEST = DONE + 16,
	CALL = 7
};

static uint32_t load(const uint32_t *word)
{
	return __atomic_load_n(word, __ATOMIC_ACQUIRE);
}

static int make_memfd(void)
{
	int fd = memfd_create("contract", MFD_CLOEXEC);

	ck_assert_int_eq(ftruncate(fd, BLOCK_BYTES), 0);
	return fd;
}

static void post_and_wait(CUdeviceptr page)
{
	CUstreamBatchMemOpParams writes[] = {
		{ .writeValue = { CU_STREAM_MEM_OP_WRITE_VALUE_32, page + DONE * sizeof(uint32_t), .value = 0 } },
		{ .writeValue = { CU_STREAM_MEM_OP_WRITE_VALUE_32, page + REQUEST * sizeof(uint32_t), .value = CALL } },
	};

	OK(cu.StreamBatchMemOp(stream, ARRAY_SIZE(writes), writes, 0));
	OK(cu.StreamWaitValue64(stream, page + DONE * sizeof(uint32_t), 1, CU_STREAM_WAIT_VALUE_GEQ));
}

static void take_request(uint32_t *page)
{
	while (__atomic_exchange_n(&page[REQUEST], 0, __ATOMIC_ACQ_REL) != CALL)
		usleep(50);
}

/* Returns whether the stream was still busy a while after its request. */
static bool hold_and_release(uint32_t *page, uint32_t *flag)
{
	take_request(page);
	usleep(1000);

	const bool was_held = !load(&page[DONE]) && cu.StreamQuery(stream) == CUDA_ERROR_NOT_READY;
	open_gate(flag);
	OK(cu.StreamSynchronize(stream));
	return was_held;
}

START_TEST(either_half_of_the_gate_releases_a_replayed_wait)
{
	CUdeviceptr device;

	gpu_start();
	uint32_t *page = register_memfd(make_memfd(), &device);
	begin_capture();
	post_and_wait(device);
	CUgraphExec graph = end_capture();

	const int halves[] = { DONE, DONE, DEAD };
	for (size_t i = 0; i < ARRAY_SIZE(halves); i++) {
		OK(cu.GraphLaunch(graph, stream));
		ck_assert(hold_and_release(page, &page[halves[i]]));
	}
	OK(cu.GraphLaunch(graph, stream)); /* It clears only its own half, so this one passes at once. */
	OK(cu.StreamSynchronize(stream));
	ck_assert_uint_eq(load(&page[DEAD]), 1);
}
END_TEST

static void post_and_wait_on_the_host(void *argument)
{
	uint32_t *page = argument;

	page[DONE] = 0;
	__atomic_store_n(&page[REQUEST], CALL, __ATOMIC_RELEASE);
	while (!load(&page[DONE]))
		usleep(50);
}

START_TEST(a_host_function_holds_its_stream_in_each_replay)
{
	CUdeviceptr device;

	gpu_start();
	uint32_t *page = register_memfd(make_memfd(), &device);
	begin_capture();
	OK(cu.LaunchHostFunc(stream, post_and_wait_on_the_host, page));
	CUgraphExec graph = end_capture();

	for (int i = 0; i < 2; i++) {
		OK(cu.GraphLaunch(graph, stream));
		ck_assert(hold_and_release(page, &page[DONE]));
	}
}
END_TEST

/* The pitch is odd, and so is the start. */
START_TEST(a_graph_fills_rows_of_registered_memory)
{
	CUdeviceptr device, again;

	gpu_start();
	uint8_t *bytes = (uint8_t *)register_memfd(make_memfd(), &device);
	EXPECT(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED,
	       cu.MemHostRegister(bytes, BLOCK_BYTES, CU_MEMHOSTREGISTER_DEVICEMAP));
	OK(cu.MemHostGetDevicePointer(&again, bytes, 0));
	ck_assert_uint_eq(again, device);

	begin_capture();
	OK(cu.MemsetD2D8Async(device + 1, 3, 'y', 2, 2, stream));
	OK(cu.GraphLaunch(end_capture(), stream));
	OK(cu.StreamSynchronize(stream));
	ck_assert_mem_eq(bytes, "\0yy\0yy\0", 7);
}
END_TEST

START_TEST(a_graph_copies_through_registered_memory_and_writes_a_word)
{
	CUdeviceptr device;

	gpu_start();
	const uint32_t *host = register_memfd(make_memfd(), &device);
	CUdeviceptr from = device_alloc(WORDS_BYTES), to = device_alloc(WORDS_BYTES);
	begin_capture();
	OK(cu.MemcpyAsync(device, from, WORDS_BYTES, stream));
	OK(cu.MemcpyAsync(to, device, WORDS_BYTES, stream));
	OK(cu.MemsetD32Async(device + WORDS_BYTES, 0x01020304, 1, stream));
	CUgraphExec graph = end_capture();

	for (uint32_t first = 1; first <= 2; first++) {
		put_words(from, first);
		OK(cu.GraphLaunch(graph, stream));
		expect_words(to, first);
	}
	ck_assert_uint_eq(host[WORDS], 0x01020304);
}
END_TEST

/* Where the GPU can, the second launch is chained to the first. */
static void add_twice(CUdeviceptr words, CUstream on)
{
	struct probe_args args = { words, words, WORDS, 1, PROBE_THREADS * sizeof(uint32_t) };
	CUlaunchAttribute chained = { CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
				      .value.programmaticStreamSerializationAllowed = 1 };
	int target;

	OK(cu.FuncGetAttribute(&target, CU_FUNC_ATTRIBUTE_PTX_VERSION, probe));

	const CUlaunchConfig config = {
		DIV_ROUND_UP(WORDS, PROBE_THREADS),
		1,
		1,
		PROBE_THREADS,
		1,
		1,
		args.shared_bytes,
		on,
		&chained,
		target >= 90,
	};
	OK(probe_launch(probe, args, on));
	OK(cu.LaunchKernelEx(&config, probe, (void *[]){ &args }, NULL));
}

static void hand_over(CUevent event, CUstream from, CUstream to)
{
	OK(cu.EventRecord(event, from));
	OK(cu.StreamWaitEvent(to, event, 0));
}

/* A direct call does this for a shared expert, with one stream and one event for all captures and for plain launches.
 */
START_TEST(a_capture_follows_an_event_to_another_stream_and_back)
{
	CUgraphExec graphs[2];
	CUstream other;
	CUevent event;
	CUgraph unjoined;

	gpu_start();
	OK(cu.StreamCreate(&other, CU_STREAM_NON_BLOCKING));
	OK(cu.EventCreate(&event, CU_EVENT_DISABLE_TIMING));
	CUdeviceptr words = device_alloc(WORDS_BYTES);
	put_words(words, 0);
	for (size_t i = 0; i <= ARRAY_SIZE(graphs); i++) {
		if (i < ARRAY_SIZE(graphs))
			begin_capture();
		add_twice(words, stream);
		hand_over(event, stream, other);
		add_twice(words, other);
		hand_over(event, other, stream);
		add_twice(words, stream);
		if (i < ARRAY_SIZE(graphs))
			graphs[i] = end_capture();
	}
	for (size_t i = 0; i < ARRAY_SIZE(graphs); i++)
		OK(cu.GraphLaunch(graphs[i], stream));
	expect_words(words, 18);

	begin_capture();
	hand_over(event, stream, other);
	add_twice(words, other);
	REFUSED(cu.StreamEndCapture(stream, &unjoined));
}
END_TEST

enum {
	TRIPS = 20
};

static void serve_with_kernels(void)
{
	CUdeviceptr unused;

	gpu_start();
	uint32_t *page = register_memfd(hear_fd(), &unused);
	CUdeviceptr words = hear_memory();
	add_words(words, 0);
	OK(cu.StreamSynchronize(stream));
	meet();
	for (int i = 0; i < TRIPS; i++) {
		take_request(page);
		add_words(words, 100);
		OK(cu.StreamSynchronize(stream));
		open_gate(&page[DONE]);
	}
	OK(cu.IpcCloseMemHandle(words));
}

/* A wait that kept the GPU for itself would hang here, and a missing fence would lose a sum. */
START_TEST(another_process_runs_kernels_while_a_graph_waits_for_it)
{
	CUdeviceptr device;

	peer_start(serve_with_kernels);
	gpu_start();
	int fd = make_memfd();
	register_memfd(fd, &device);
	tell_fd(fd);
	CUdeviceptr words = device_alloc(BLOCK_BYTES);
	add_words(words, 0);
	put_words(words, 0);
	tell_memory(words);
	meet();

	begin_capture();
	add_words(words, 1);
	post_and_wait(device);
	CUgraphExec graph = end_capture();
	for (int i = 0; i < TRIPS; i++)
		OK(cu.GraphLaunch(graph, stream));
	expect_words(words, TRIPS * 101);
	peer_finish();
}
END_TEST

struct graph_contract graph_contract(void)
{
	return (struct graph_contract){
		a_capture_runs_nothing_and_cannot_be_waited_for,
		a_graph_fills_rows_of_registered_memory,
		a_host_function_holds_its_stream_in_each_replay,
		either_half_of_the_gate_releases_a_replayed_wait,
		a_graph_copies_through_registered_memory_and_writes_a_word,
		a_capture_follows_an_event_to_another_stream_and_back,
		another_process_runs_kernels_while_a_graph_waits_for_it,
	};
}
