/* What moed assumes of the CUDA driver. These run unchanged on the stand-in and on a real driver, where a failure means
 * that the stand-in, and perhaps moed, has it wrong. None plants a fault or leaves a stream waiting.
 *
 *     contract one-process|two-processes
 *
 * The tests of one process share a context, since a real one can take seconds to start. */
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util.h"
#include "tests/bundle/contract_graphs.h"

enum {
	DEFAULT_SHARED_BYTES = 48 << 10,
	NOBODY = 65534,
	INTERIOR = 16 << 10
};

/* ---- One process ---- */

static void *allocate_in_new_thread(void *context)
{
	CUdeviceptr address;

	EXPECT(CUDA_ERROR_INVALID_CONTEXT, cu.MemAlloc(&address, 1));
	OK(cu.CtxPushCurrent(context));
	OK(cu.MemFree(device_alloc(1)));
	OK(cu.CtxPopCurrent(&(CUcontext){ NULL }));
	EXPECT(CUDA_ERROR_INVALID_CONTEXT, cu.MemAlloc(&address, 1));
	return NULL;
}

START_TEST(each_thread_needs_the_context)
{
	CUcontext context;
	pthread_t thread;

	gpu_start();
	OK(cu.DevicePrimaryCtxRetain(&context, 0));
	ck_assert_int_eq(pthread_create(&thread, NULL, allocate_in_new_thread, context), 0);
	ck_assert_int_eq(pthread_join(thread, NULL), 0);
}
END_TEST

START_TEST(an_allocation_knows_its_range)
{
	CUdeviceptr base;
	size_t size, free, total;
	int exportable = 0, type = 0;

	gpu_start();
	CUdeviceptr address = device_alloc(BLOCK_BYTES);
	ck_assert_uint_eq(address % 256, 0);
	OK(cu.MemGetAddressRange(&base, &size, address + INTERIOR));
	ck_assert_uint_eq(base, address);
	ck_assert_uint_eq(size, BLOCK_BYTES);
	OK(cu.PointerGetAttribute(&exportable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, address + INTERIOR));
	ck_assert(exportable);
	OK(cu.PointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address));
	ck_assert_int_eq(type, CU_MEMORYTYPE_DEVICE);
	REFUSED(cu.PointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)&type));

	OK(cu.MemGetInfo(&free, &total));
	ck_assert_uint_le(free, total - BLOCK_BYTES);
	EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cu.MemAlloc(&base, 2 * total));
	OK(cu.MemFree(address));
}
END_TEST

START_TEST(a_launch_has_limits)
{
	int most;

	gpu_start();
	CUdeviceptr words = device_alloc(WORDS_BYTES);
	struct probe_args args = { words, words, WORDS, 5, DEFAULT_SHARED_BYTES };
	void *parameters[] = { &args };
	put_words(words, 0);
	REFUSED(cu.LaunchKernel(probe, 0, 1, 1, PROBE_THREADS, 1, 1, args.shared_bytes, stream, parameters, NULL));
	REFUSED(cu.LaunchKernel(probe, 1, 65536, 1, PROBE_THREADS, 1, 1, args.shared_bytes, stream, parameters, NULL));
	REFUSED(cu.LaunchKernel(probe, 1, 1, 1, 2 * PROBE_THREADS, 1, 1, args.shared_bytes, stream, parameters, NULL));
	OK(probe_launch(probe, args, stream));

	OK(cu.DeviceGetAttribute(&most, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 0));
	args.shared_bytes = most;
	EXPECT(CUDA_ERROR_INVALID_VALUE, probe_launch(probe, args, stream));
	REFUSED(cu.FuncSetAttribute(probe, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most + 1));
	OK(cu.FuncSetAttribute(probe, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most));
	OK(probe_launch(probe, args, stream));
	expect_words(words, 10);
}
END_TEST

START_TEST(a_held_stream_runs_later_and_in_order)
{
	CUstreamCaptureStatus capture;
	CUdeviceptr unused;
	CUevent event;

	gpu_start();
	CUdeviceptr words = device_alloc(WORDS_BYTES);
	uint32_t *pinned = pinned_alloc(WORDS_BYTES, &unused);
	OK(cu.MemsetD8Async(words, 0, WORDS_BYTES, stream)); /* may be a kernel too */
	add_words(words, 0);
	OK(cu.StreamIsCapturing(stream, &capture));
	ck_assert_int_eq(capture, CU_STREAM_CAPTURE_STATUS_NONE);
	OK(cu.EventCreate(&event, CU_EVENT_DISABLE_TIMING));
	OK(cu.EventQuery(event)); /* never recorded */

	pinned[WORDS - 1] = 0;
	uint32_t *gate = close_gate();
	OK(cu.MemsetD8Async(words, 1, WORDS_BYTES, stream));
	add_words(words, 1);
	add_words(words, 2);
	OK(cu.MemcpyDtoHAsync(pinned, words, WORDS_BYTES, stream));
	OK(cu.EventRecord(event, stream));
	CUresult early = cu.EventQuery(event);
	uint32_t early_word = pinned[WORDS - 1];
	open_gate(gate);

	OK(cu.EventSynchronize(event));
	EXPECT(CUDA_ERROR_NOT_READY, early);
	ck_assert_uint_eq(early_word, 0);
	ck_assert_uint_eq(pinned[WORDS - 1], 0x01010104);
}
END_TEST

START_TEST(pageable_copies_finish_with_the_host_side_at_once)
{
	uint32_t word = 7;

	gpu_start();
	CUdeviceptr address = device_alloc(sizeof word);
	OK(cu.MemcpyHtoDAsync(address, &word, sizeof word, stream));
	word = 0;
	OK(cu.MemcpyDtoHAsync(&word, address, sizeof word, stream));
	ck_assert_uint_eq(word, 7);
}
END_TEST

START_TEST(a_stream_wait_compares_across_wrap_around)
{
	CUdeviceptr address;

	gpu_start();
	uint32_t *counter = pinned_alloc(sizeof *counter, &address);
	*counter = 2;
	OK(cu.StreamWaitValue32(stream, address, UINT32_MAX - 2, CU_STREAM_WAIT_VALUE_GEQ));
	OK(cu.StreamSynchronize(stream));
}
END_TEST

/* ---- Host memory in two processes ---- */

static void fill_memfd_and_release_the_wait(void)
{
	CUdeviceptr device;

	gpu_start();
	uint32_t *host = register_memfd(hear_fd(), &device);
	meet();
	for (uint32_t i = 0; i < WORDS; i++)
		host[i] = i;
	open_gate(&host[WORDS]);
	meet();
}

START_TEST(a_sealed_memfd_serves_both_processes)
{
	CUdeviceptr device;

	peer_start(fill_memfd_and_release_the_wait);
	gpu_start();
	int fd = memfd_create("contract", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	ck_assert_int_eq(ftruncate(fd, BLOCK_BYTES), 0);
	ck_assert_int_eq(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
	uint32_t *host = register_memfd(fd, &device);
	EXPECT(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, cu.MemHostRegister(host, BLOCK_BYTES, 0));
	tell_fd(fd);
	meet();

	OK(cu.StreamWaitValue32(stream, device + WORDS_BYTES, 1, CU_STREAM_WAIT_VALUE_GEQ));
	add_words(device, 100);
	OK(cu.StreamSynchronize(stream));
	ck_assert_uint_eq(host[WORDS - 1], 100 + WORDS - 1);
	meet();
	OK(cu.MemHostUnregister(host));
	REFUSED(cu.MemHostUnregister(host));
	peer_finish();
}
END_TEST

/* ---- Legacy memory handles ---- */

static void export_interior_pointer(void)
{
	gpu_start();
	CUdeviceptr base = device_alloc(BLOCK_BYTES);
	put_words(base, 1000);
	put_words(base + INTERIOR, 2000);
	tell_memory(base + INTERIOR);
	meet();
	expect_words(base, 1007);
}

START_TEST(a_handle_names_the_base_of_its_allocation)
{
	CUdeviceptr base;
	size_t size;

	peer_start(export_interior_pointer);
	gpu_start();
	CUdeviceptr opened = hear_memory();
	OK(cu.MemGetAddressRange(&base, &size, opened));
	ck_assert_uint_eq(base, opened);
	ck_assert_uint_eq(size, BLOCK_BYTES);
	expect_words(opened + INTERIOR, 2000);
	add_words(opened, 7);
	OK(cu.StreamSynchronize(stream));
	OK(cu.IpcCloseMemHandle(opened));
	meet();
	peer_finish();
}
END_TEST

static void export_twice(void)
{
	gpu_start();
	CUdeviceptr base = device_alloc(BLOCK_BYTES);
	put_words(base, 1000);
	tell_memory(base);
	tell_memory(base);
	meet();
}

START_TEST(opens_are_counted)
{
	peer_start(export_twice);
	gpu_start();
	CUdeviceptr opened = hear_memory();
	ck_assert_uint_eq(hear_memory(), opened);
	OK(cu.IpcCloseMemHandle(opened));
	expect_words(opened, 1000);
	OK(cu.IpcCloseMemHandle(opened));
	REFUSED(cu.IpcCloseMemHandle(opened));
	meet();
	peer_finish();
}
END_TEST

START_TEST(an_import_outlives_its_exporter)
{
	peer_start(export_twice);
	gpu_start();
	CUdeviceptr opened = hear_memory();
	peer_signal(SIGSTOP);
	add_words(opened, 1);
	expect_words(opened, 1001);
	peer_signal(SIGKILL);
	OK(cu.MemGetAddressRange(NULL, &(size_t){ 0 }, opened));
	expect_words(opened, 1001); /* a copy first: it is refused where a kernel would fault */
	add_words(opened, 1);
	expect_words(opened, 1002);
	OK(cu.IpcCloseMemHandle(opened));
}
END_TEST

START_TEST(an_exporter_cannot_open_its_own_handle)
{
	CUipcMemHandle handle;
	CUdeviceptr opened;

	gpu_start();
	OK(cu.IpcGetMemHandle(&handle, device_alloc(BLOCK_BYTES)));
	EXPECT(CUDA_ERROR_INVALID_CONTEXT, cu.IpcOpenMemHandle(&opened, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
}
END_TEST

START_TEST(memory_allocated_again_has_a_new_handle)
{
	CUipcMemHandle handles[2] = { 0 };

	gpu_start();
	for (size_t i = 0; i < ARRAY_SIZE(handles); i++) {
		CUdeviceptr address = device_alloc(BLOCK_BYTES);
		OK(cu.IpcGetMemHandle(&handles[i], address));
		OK(cu.MemFree(address));
	}
	ck_assert_mem_ne(&handles[0], &handles[1], sizeof handles[0]);
}
END_TEST

START_TEST(junk_handles_are_refused_without_harm)
{
	CUipcMemHandle memory;
	CUipcEventHandle event;

	gpu_start();
	for (int byte = 0; byte <= UINT8_MAX; byte += UINT8_MAX / 3) {
		memset(&memory, byte, sizeof memory);
		memset(&event, byte, sizeof event);
		REFUSED(cu.IpcOpenMemHandle(&(CUdeviceptr){ 0 }, memory, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
		REFUSED(cu.IpcOpenEventHandle(&(CUevent){ NULL }, event));
	}
	CUdeviceptr words = device_alloc(WORDS_BYTES);
	put_words(words, 3);
	expect_words(words, 3);
}
END_TEST

/* ---- Shared events ---- */

static void tell_event(CUevent event)
{
	CUipcEventHandle handle;

	OK(cu.IpcGetEventHandle(&handle, event));
	tell(&handle, sizeof handle);
}

static CUresult hear_event(CUevent *ret)
{
	CUipcEventHandle handle;

	hear(&handle, sizeof handle);
	return cu.IpcOpenEventHandle(ret, handle);
}

static void produce_behind_a_gate(void)
{
	gpu_start();
	CUdeviceptr words = device_alloc(BLOCK_BYTES);
	CUevent event = shared_event();
	add_words(words, 0);
	put_words(words, 0);
	tell_memory(words);
	tell_event(event);
	meet();

	uint32_t *gate = close_gate();
	add_words(words, 9);
	OK(cu.EventRecord(event, stream));
	meet();
	meet();
	open_gate(gate);
	meet();
}

START_TEST(a_shared_event_follows_the_other_stream)
{
	CUevent event;

	peer_start(produce_behind_a_gate);
	gpu_start();
	CUdeviceptr words = hear_memory();
	OK(hear_event(&event));
	OK(cu.EventQuery(event));
	meet();
	meet();
	CUresult early = cu.EventQuery(event);
	meet();
	EXPECT(CUDA_ERROR_NOT_READY, early);

	CUresult result;
	while ((result = cu.EventQuery(event)) == CUDA_ERROR_NOT_READY)
		usleep(100);
	OK(result);
	expect_words(words, 9);
	OK(cu.EventDestroy(event));
	OK(cu.IpcCloseMemHandle(words));
	meet();
	peer_finish();
}
END_TEST

static void export_a_finished_event(void)
{
	gpu_start();
	CUevent event = shared_event();
	OK(cu.EventRecord(event, stream));
	OK(cu.StreamSynchronize(stream));
	tell_event(event);
	meet();
}

START_TEST(a_dead_process_s_event_can_be_closed)
{
	CUevent event;

	peer_start(export_a_finished_event);
	gpu_start();
	OK(hear_event(&event));
	peer_signal(SIGKILL);
	OK(cu.EventDestroy(event));
	OK(cu.CtxSynchronize());
}
END_TEST

/* A batch hands over to its second stream and back with one event. */
START_TEST(a_stream_waits_for_the_record_that_an_event_had_at_the_time)
{
	CUstream other;
	CUevent event;

	gpu_start();
	OK(cu.StreamCreate(&other, CU_STREAM_NON_BLOCKING));
	OK(cu.EventCreate(&event, CU_EVENT_DISABLE_TIMING));

	uint32_t *gate = close_gate();
	OK(cu.EventRecord(event, stream));
	OK(cu.StreamWaitEvent(other, event, 0));
	OK(cu.EventRecord(event, other));
	OK(cu.StreamWaitEvent(stream, event, 0));
	usleep(20000);
	EXPECT(CUDA_ERROR_NOT_READY, cu.EventQuery(event));
	open_gate(gate);
	OK(cu.StreamSynchronize(stream));
	OK(cu.EventQuery(event));
}
END_TEST

START_TEST(only_an_untimed_interprocess_event_is_shared)
{
	CUipcEventHandle handle;
	CUevent event;

	gpu_start();
	EXPECT(CUDA_ERROR_INVALID_VALUE, cu.EventCreate(&event, CU_EVENT_INTERPROCESS));
	OK(cu.EventCreate(&event, CU_EVENT_DISABLE_TIMING));
	REFUSED(cu.IpcGetEventHandle(&handle, event));
}
END_TEST

/* ---- Allocations passed as file descriptors ---- */

static CUdeviceptr export_vmm(void)
{
	CUmemGenericAllocationHandle handle = vmm_create(BLOCK_BYTES);
	int fd;

	OK(cu.MemExportToShareableHandle(&fd, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
	CUdeviceptr address = vmm_map(handle, BLOCK_BYTES);
	put_words(address, 50);
	tell_fd(fd);
	return address;
}

static CUdeviceptr import_vmm(int fd)
{
	CUmemGenericAllocationHandle handle;

	OK(cu.MemImportFromShareableHandle(&handle, (void *)(intptr_t)fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
	close(fd);
	return vmm_map(handle, BLOCK_BYTES);
}

static void export_vmm_and_wait(void)
{
	gpu_start();
	export_vmm();
	meet();
}

/* Direct mode maps weights so, once for each mailbox. */
static void expect_read_only_view(int fd, uint32_t first)
{
	CUmemGenericAllocationHandle handle;
	CUdeviceptr view, copy = device_alloc(WORDS_BYTES);
	struct error err;

	OK(cu.MemImportFromShareableHandle(&handle, (void *)(intptr_t)fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
	ck_assert_msg(cuda_map_vmm(handle, BLOCK_BYTES, 0, false, &view, &err) == 0, "%s", err.message);
	OK(cu.MemRelease(handle));
	OK(probe_launch(probe, (struct probe_args){ copy, view, WORDS }, stream));
	expect_words(copy, first);
}

START_TEST(a_descriptor_outlives_its_exporter)
{
	peer_start(export_vmm_and_wait);
	gpu_start();
	int fd = hear_fd();
	peer_signal(SIGKILL);
	expect_read_only_view(fd, 50);
	CUdeviceptr words = import_vmm(fd);
	add_words(words, 1);
	expect_words(words, 51);
	OK(cu.MemUnmap(words, BLOCK_BYTES));
	OK(cu.MemAddressFree(words, BLOCK_BYTES));
}
END_TEST

static void import_vmm_as_another_user(void)
{
	dlopen("libcuda.so.1", RTLD_NOW); /* while this process can still reach a private build folder */
	if (geteuid() != 0 || setuid(NOBODY) < 0)
		report_skipped("a_descriptor_shares_memory_between_users",
			       "only root can change user, so both had one");
	gpu_start();
	CUdeviceptr words = import_vmm(hear_fd());
	add_words(words, 2);
	OK(cu.StreamSynchronize(stream));
}

START_TEST(a_descriptor_shares_memory_between_users)
{
	peer_start(import_vmm_as_another_user);
	gpu_start();
	CUdeviceptr words = export_vmm();
	peer_finish();
	expect_words(words, 52);
}
END_TEST

START_TEST(the_two_ways_of_sharing_do_not_mix)
{
	CUmemGenericAllocationHandle handle;
	CUipcMemHandle legacy;
	int exportable = 0;

	gpu_start();
	CUdeviceptr address = vmm_map(vmm_create(BLOCK_BYTES), BLOCK_BYTES);
	OK(cu.PointerGetAttribute(&exportable, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, address));
	ck_assert(!exportable);
	REFUSED(cu.IpcGetMemHandle(&legacy, address));

	intptr_t fd = memfd_create("contract", MFD_CLOEXEC);
	REFUSED(cu.MemImportFromShareableHandle(&handle, (void *)fd, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
}
END_TEST

int main(int argc, char **argv)
{
	const struct graph_contract graphs = graph_contract();
	const TTest *const of_one[] = {
		each_thread_needs_the_context,
		an_allocation_knows_its_range,
		a_launch_has_limits,
		a_held_stream_runs_later_and_in_order,
		pageable_copies_finish_with_the_host_side_at_once,
		a_stream_wait_compares_across_wrap_around,
		a_stream_waits_for_the_record_that_an_event_had_at_the_time,
		an_exporter_cannot_open_its_own_handle,
		memory_allocated_again_has_a_new_handle,
		only_an_untimed_interprocess_event_is_shared,
		the_two_ways_of_sharing_do_not_mix,
		graphs.capture,
		graphs.fill,
		graphs.host_function,
		graphs.gate,
		graphs.copies,
		graphs.branches,
		junk_handles_are_refused_without_harm,
	};
	const TTest *const of_two[] = {
		a_sealed_memfd_serves_both_processes,
		a_handle_names_the_base_of_its_allocation,
		opens_are_counted,
		a_shared_event_follows_the_other_stream,
		a_descriptor_shares_memory_between_users,
		a_descriptor_outlives_its_exporter,
		a_dead_process_s_event_can_be_closed,
		an_import_outlives_its_exporter,
		graphs.other_process,
	};

	if (argc == 2 && strcmp(argv[1], "one-process") == 0)
		return run_tests("driver contract", of_one, ARRAY_SIZE(of_one), CK_NOFORK);
	if (argc == 2 && strcmp(argv[1], "two-processes") == 0)
		return run_tests("driver contract", of_two, ARRAY_SIZE(of_two), CK_FORK);
	fputs("usage: contract one-process|two-processes\n", stderr);
	return EXIT_FAILURE;
}
