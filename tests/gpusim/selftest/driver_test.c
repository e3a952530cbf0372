/* What only the stand-in may be asked to do: fault, hang, fail on demand, and refuse what a GPU leaves undefined. */
#include <dirent.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/util.h"
#include "tests/bundle/gpu_test.h"

enum {
	THREADS = 4,
	ROUNDS = 25
};

static void start(void)
{
	char name[64];

	gpu_start();
	OK(cu.DeviceGetName(name, sizeof name, 0));
	ck_assert_ptr_nonnull(strstr(name, "stand-in"));
}

/* Returns the wait status of a copy of this process that runs `body`. */
static int status_of(int (*body)(CUdeviceptr), CUdeviceptr address)
{
	int status;
	pid_t child = fork();

	if (child == 0) {
		signal(SIGSEGV, SIG_DFL); /* not a sanitizer's handler */
		prctl(PR_SET_DUMPABLE, 0);
		_exit(body(address));
	}
	ck_assert_int_eq(waitpid(child, &status, 0), child);
	return status;
}

static int dereference(CUdeviceptr address)
{
	return *(volatile uint8_t *)address;
}

START_TEST(the_host_faults_on_device_memory)
{
	start();
	const CUdeviceptr kinds[] = { device_alloc(WORDS_BYTES), vmm_map(vmm_create(BLOCK_BYTES), BLOCK_BYTES) };
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		ck_assert_int_eq(WTERMSIG(status_of(dereference, kinds[i])), SIGSEGV);
		put_words(kinds[i], 0);
		add_words(kinds[i], 1);
		expect_words(kinds[i], 1);
		ck_assert_int_eq(WTERMSIG(status_of(dereference, kinds[i])), SIGSEGV);
	}
}
END_TEST

START_TEST(cuda_does_not_survive_a_fork)
{
	start();
	int status = status_of((int (*)(CUdeviceptr))cu.MemFree, device_alloc(1));
	ck_assert_int_eq(WEXITSTATUS(status), CUDA_ERROR_NOT_INITIALIZED);
}
END_TEST

START_TEST(fresh_memory_is_poisoned)
{
	uint32_t word = 0;

	start();
	OK(cu.MemcpyDtoHAsync(&word, device_alloc(BLOCK_BYTES) + BLOCK_BYTES - sizeof word, sizeof word, stream));
	ck_assert_uint_eq(word, UINT32_MAX);
}
END_TEST

static void expect_lost(CUresult error)
{
	EXPECT(error, cu.StreamSynchronize(stream));
	EXPECT(error, cu.MemAlloc(&(CUdeviceptr){ 0 }, 1));
	EXPECT(error, cu.CtxSynchronize());
	ck_assert_int_eq(cuda_check(error, "a kernel", NULL), -ENOTRECOVERABLE);
}

START_TEST(an_overrun_of_one_word_loses_the_context)
{
	start();
	CUdeviceptr words = device_alloc(WORDS_BYTES - sizeof(uint32_t));
	EXPECT(CUDA_ERROR_INVALID_VALUE, cu.MemsetD8Async(words, 0, WORDS_BYTES, stream));
	add_words(words, 1);
	expect_lost(CUDA_ERROR_ILLEGAL_ADDRESS);
}
END_TEST

START_TEST(a_kernel_cannot_reach_pageable_memory)
{
	uint32_t words[WORDS] = { 0 };

	start();
	add_words((uintptr_t)words, 1);
	expect_lost(CUDA_ERROR_ILLEGAL_ADDRESS);
}
END_TEST

START_TEST(a_misaligned_pointer_loses_the_context)
{
	start();
	add_words(device_alloc(BLOCK_BYTES) + 2, 1);
	expect_lost(CUDA_ERROR_MISALIGNED_ADDRESS);
}
END_TEST

START_TEST(unmapping_under_queued_work_loses_the_context)
{
	start();
	CUdeviceptr words = vmm_map(vmm_create(BLOCK_BYTES), BLOCK_BYTES);
	uint32_t *gate = close_gate();
	add_words(words, 1);
	cuda_unmap_vmm(words, BLOCK_BYTES);
	open_gate(gate);
	expect_lost(CUDA_ERROR_ILLEGAL_ADDRESS);
}
END_TEST

START_TEST(a_held_stream_holds_only_those_ordered_with_it)
{
	CUevent event;

	start();
	CUdeviceptr words = device_alloc(WORDS_BYTES);
	CUstream independent = stream;
	OK(cu.EventCreate(&event, CU_EVENT_DISABLE_TIMING));
	OK(cu.StreamCreate(&stream, CU_STREAM_DEFAULT));
	uint32_t *gate = close_gate();
	OK(cu.StreamDestroy(stream));
	OK(cu.EventRecord(event, NULL));

	stream = independent;
	put_words(words, 4);
	expect_words(words, 4);
	EXPECT(CUDA_ERROR_NOT_READY, cu.EventQuery(event));
	open_gate(gate);
	OK(cu.StreamSynchronize(NULL));
	OK(cu.EventQuery(event));
}
END_TEST

static void *add_on_a_stream_of_its_own(void *context)
{
	CUstream own;
	uint32_t word = 0;

	OK(cu.CtxSetCurrent(context));
	OK(cu.StreamCreate(&own, CU_STREAM_NON_BLOCKING));
	for (int i = 0; i < ROUNDS; i++) {
		CUdeviceptr address = device_alloc(sizeof word);
		OK(cu.MemcpyHtoDAsync(address, &word, sizeof word, own));
		OK(probe_launch(probe, (struct probe_args){ address, address, 1, 1 }, own));
		OK(cu.MemcpyDtoHAsync(&word, address, sizeof word, own));
		OK(cu.MemFree(address));
	}
	ck_assert_uint_eq(word, ROUNDS);
	return NULL;
}

static void run_threads(void)
{
	pthread_t threads[THREADS];
	CUcontext context;

	OK(cu.DevicePrimaryCtxRetain(&context, 0));
	for (int i = 0; i < THREADS; i++)
		ck_assert_int_eq(pthread_create(&threads[i], NULL, add_on_a_stream_of_its_own, context), 0);
	for (int i = 0; i < THREADS; i++)
		ck_assert_int_eq(pthread_join(threads[i], NULL), 0);
}

static void *hang(void *unused)
{
	(void)unused;
	cu.IpcCloseMemHandle(0);
	abort();
}

START_TEST(threads_carry_on_beside_a_hung_call)
{
	pthread_t hung;

	setenv("GPUSIM_HANG", "cuIpcCloseMemHandle", 1);
	start();
	ck_assert_int_eq(pthread_create(&hung, NULL, hang, NULL), 0);
	run_threads();
	ck_assert_int_eq(pthread_tryjoin_np(hung, NULL), EBUSY);
}
END_TEST

START_TEST(calls_fail_on_demand)
{
	setenv("GPUSIM_FAIL", "cuMemAlloc:2:2", 1);
	start();
	CUdeviceptr address = device_alloc(1);
	EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cu.MemAlloc(&address, 1));
	EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cu.MemAlloc(&address, 1));
	OK(cu.MemFree(address));
}
END_TEST

START_TEST(there_may_be_no_device)
{
	struct error err;

	setenv("GPUSIM_DEVICES", "0", 1);
	ck_assert_int_eq(cuda_driver_load(&err), -ENODEV);
	ck_assert_ptr_nonnull(strstr(err.message, "CUDA_ERROR_NO_DEVICE"));
}
END_TEST

/* A real driver can capture the copy, and nothing of moed's does. */
START_TEST(a_capture_takes_nothing_from_outside)
{
	uint32_t pageable = 0;
	CUgraph graph;
	CUevent event;

	start();
	CUdeviceptr word = device_alloc(sizeof pageable);
	OK(cu.EventCreate(&event, 0));
	for (int i = 0; i < 2; i++) {
		OK(cu.StreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
		if (i == 0)
			EXPECT(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, cu.StreamWaitEvent(stream, event, 0));
		else
			EXPECT(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
			       cu.MemcpyHtoDAsync(word, &pageable, sizeof pageable, stream));
		EXPECT(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, cu.StreamEndCapture(stream, &graph));
	}
}
END_TEST

/* Two branches fill the same byte, so either may come last. */
START_TEST(the_branches_of_a_graph_run_in_any_order)
{
	CUgraphExec executable;
	CUdeviceptr address;
	CUstream other;
	CUgraph graph;
	CUevent event;
	unsigned seen = 0;

	start();
	const uint8_t *byte = (uint8_t *)pinned_alloc(1, &address);
	OK(cu.StreamCreate(&other, CU_STREAM_NON_BLOCKING));
	OK(cu.EventCreate(&event, 0));
	OK(cu.StreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
	OK(cu.EventRecord(event, stream));
	OK(cu.StreamWaitEvent(other, event, 0));
	OK(cu.MemsetD8Async(address, 1, 1, stream));
	OK(cu.MemsetD8Async(address, 2, 1, other));
	OK(cu.EventRecord(event, other));
	OK(cu.StreamWaitEvent(stream, event, 0));
	OK(cu.StreamEndCapture(stream, &graph));
	OK(cu.GraphInstantiateWithFlags(&executable, graph, 0));
	for (int i = 0; i < 32; i++) {
		OK(cu.GraphLaunch(executable, stream));
		OK(cu.StreamSynchronize(stream));
		seen |= *byte;
	}
	ck_assert_uint_eq(seen, 3);
}
END_TEST

static void write_to_read_only_memory(int how)
{
	CUdeviceptr words, pinned;
	struct error err;

	start();
	ck_assert_int_eq(cuda_map_vmm(vmm_create(BLOCK_BYTES), BLOCK_BYTES, 0, false, &words, &err), 0);
	uint32_t *host = pinned_alloc(WORDS_BYTES, &pinned);
	OK(cu.MemcpyDtoHAsync(host, words, WORDS_BYTES, stream));
	OK(cu.StreamSynchronize(stream));
	if (how == 0)
		add_words(words, 1);
	else
		OK(how == 1 ? cu.MemcpyHtoDAsync(words, host, WORDS_BYTES, stream)
			    : cu.MemsetD8Async(words, 0, 1, stream));
	EXPECT(CUDA_ERROR_ILLEGAL_ADDRESS, cu.StreamSynchronize(stream));
}

START_TEST(a_kernel_cannot_write_to_a_read_only_mapping)
{
	write_to_read_only_memory(0);
}
END_TEST

START_TEST(a_copy_cannot_write_to_a_read_only_mapping)
{
	write_to_read_only_memory(1);
}
END_TEST

START_TEST(a_fill_cannot_write_to_a_read_only_mapping)
{
	write_to_read_only_memory(2);
}
END_TEST

static void call_the_driver(void *result)
{
	*(CUresult *)result = cu.StreamQuery(stream);
}

START_TEST(a_host_function_may_not_call_the_driver)
{
	CUresult result = CUDA_SUCCESS;

	start();
	OK(cu.LaunchHostFunc(stream, call_the_driver, &result));
	OK(cu.StreamSynchronize(stream));
	EXPECT(CUDA_ERROR_NOT_PERMITTED, result);
}
END_TEST

static void export_from_another_gpu(void)
{
	CUuuid uuid;

	setenv("GPUSIM_UUID", "7", 1);
	start();
	OK(cu.DeviceGetUuid(&uuid, 0));
	tell(&uuid, sizeof uuid);
	tell_memory(device_alloc(BLOCK_BYTES));
	meet();
}

START_TEST(another_gpu_has_its_own_identity_and_memory)
{
	CUuuid ours, theirs;
	CUipcMemHandle handle;

	peer_start(export_from_another_gpu);
	start();
	OK(cu.DeviceGetUuid(&ours, 0));
	hear(&theirs, sizeof theirs);
	ck_assert_mem_ne(&ours, &theirs, sizeof ours);
	hear(&handle, sizeof handle);
	REFUSED(cu.IpcOpenMemHandle(&(CUdeviceptr){ 0 }, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
	meet();
	peer_finish();
}
END_TEST

struct handles {
	CUipcMemHandle memory;
	CUipcEventHandle event;
};

static void export_then_replace(void)
{
	struct handles handles;

	start();
	CUdeviceptr address = device_alloc(BLOCK_BYTES);
	CUevent event = shared_event();
	OK(cu.IpcGetMemHandle(&handles.memory, address));
	OK(cu.IpcGetEventHandle(&handles.event, event));
	tell(&handles, sizeof handles);
	meet();
	OK(cu.MemFree(address));
	OK(cu.EventDestroy(event));
	device_alloc(BLOCK_BYTES); /* these reuse the descriptors */
	shared_event();
	meet();
	meet();
}

START_TEST(stale_handles_are_refused)
{
	struct handles handles;
	CUevent event;

	peer_start(export_then_replace);
	start();
	hear(&handles, sizeof handles);
	OK(cu.IpcOpenEventHandle(&event, handles.event));
	meet();
	meet();
	EXPECT(CUDA_ERROR_INVALID_HANDLE, cu.EventQuery(event));
	OK(cu.EventDestroy(event));
	EXPECT(CUDA_ERROR_INVALID_HANDLE, cu.EventDestroy(event));
	REFUSED(cu.IpcOpenEventHandle(&event, handles.event));
	REFUSED(cu.IpcOpenMemHandle(&(CUdeviceptr){ 0 }, handles.memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
	meet();
	peer_finish();
}
END_TEST

struct usage {
	size_t fds, mappings, free_bytes;
};

static struct usage usage_now(void)
{
	struct usage usage = { 0 };
	char line[512];

	DIR *fds = opendir("/proc/self/fd");
	while (fds && readdir(fds))
		usage.fds++;
	FILE *maps = fopen("/proc/self/maps", "re");
	while (maps && fgets(line, sizeof line, maps))
		usage.mappings += strstr(line, "gpusim-") != NULL;
	ck_assert(fds && maps && closedir(fds) == 0 && fclose(maps) == 0);
	OK(cu.MemGetInfo(&usage.free_bytes, &(size_t){ 0 }));
	return usage;
}

static void use_everything(struct usage before)
{
	struct handles handles;
	CUdeviceptr imported, unused;
	CUevent event;

	hear(&handles, sizeof handles);
	OK(cu.IpcOpenMemHandle(&imported, handles.memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
	OK(cu.IpcOpenEventHandle(&event, handles.event));
	CUdeviceptr own = device_alloc(BLOCK_BYTES), mapped = vmm_map(vmm_create(BLOCK_BYTES), BLOCK_BYTES);
	void *pinned = pinned_alloc(BLOCK_BYTES, &unused);
	ck_assert_uint_eq(usage_now().free_bytes, before.free_bytes - 3 * BLOCK_BYTES);
	ck_assert_uint_eq(usage_now().mappings, before.mappings + 5);

	OK(cu.IpcCloseMemHandle(imported));
	OK(cu.EventDestroy(event));
	OK(cu.MemFree(own));
	OK(cu.MemFreeHost(pinned));
	cuda_unmap_vmm(mapped, BLOCK_BYTES);
}

START_TEST(closing_returns_everything)
{
	peer_start(export_then_replace);
	start();
	struct usage before = usage_now();
	use_everything(before);
	struct usage after = usage_now();
	ck_assert_mem_eq(&before, &after, sizeof before);
	peer_signal(SIGKILL);
}
END_TEST

START_TEST(the_last_release_destroys_the_context)
{
	CUcontext context;

	start();
	struct usage before = usage_now();
	CUdeviceptr address = device_alloc(BLOCK_BYTES);
	shared_event();
	OK(cu.DevicePrimaryCtxRelease(0));
	EXPECT(CUDA_ERROR_CONTEXT_IS_DESTROYED, cu.MemFree(address));
	OK(cu.DevicePrimaryCtxRetain(&context, 0));
	EXPECT(CUDA_ERROR_INVALID_HANDLE, cu.StreamSynchronize(stream));
	struct usage after = usage_now();
	ck_assert_mem_eq(&before, &after, sizeof before);
}
END_TEST

START_TEST(each_new_context_is_traced)
{
	const int fd = memfd_create("trace", MFD_CLOEXEC);
	char path[32], lines[128] = "";
	CUcontext context;

	snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
	setenv("GPUSIM_TRACE", path, 1);
	gpu_start();
	OK(cu.DevicePrimaryCtxRetain(&context, 0));
	OK(cu.DevicePrimaryCtxRelease(0));
	OK(cu.DevicePrimaryCtxRelease(0));
	OK(cu.DevicePrimaryCtxRetain(&context, 0));
	ck_assert_int_gt(read(fd, lines, sizeof lines - 1), 0);
	ck_assert_str_eq(lines, "context driver_test\ncontext driver_test\n");
}
END_TEST

int main(void)
{
	const TTest *const tests[] = {
		the_host_faults_on_device_memory,
		cuda_does_not_survive_a_fork,
		fresh_memory_is_poisoned,
		an_overrun_of_one_word_loses_the_context,
		a_kernel_cannot_reach_pageable_memory,
		a_misaligned_pointer_loses_the_context,
		unmapping_under_queued_work_loses_the_context,
		a_held_stream_holds_only_those_ordered_with_it,
		threads_carry_on_beside_a_hung_call,
		calls_fail_on_demand,
		there_may_be_no_device,
		a_capture_takes_nothing_from_outside,
		the_branches_of_a_graph_run_in_any_order,
		a_kernel_cannot_write_to_a_read_only_mapping,
		a_copy_cannot_write_to_a_read_only_mapping,
		a_fill_cannot_write_to_a_read_only_mapping,
		a_host_function_may_not_call_the_driver,
		another_gpu_has_its_own_identity_and_memory,
		stale_handles_are_refused,
		closing_returns_everything,
		the_last_release_destroys_the_context,
		each_new_context_is_traced,
	};

	return run_tests("stand-in driver", tests, ARRAY_SIZE(tests), CK_FORK);
}
