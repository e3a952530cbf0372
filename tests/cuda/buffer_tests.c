/* Memory and events of another process. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/cuda/cuda_tests.h"

#define ALLOCATION_BYTES (2 << 20)
#define TENSOR_BYTES (16 << 10)

/* What the client exports: an allocation that starts with a tensor of ones and a tensor of twos, and an event whose
 * record is held up until the client is told to go on. */
struct exports {
	CUipcMemHandle memory;
	CUipcEventHandle event;
};

static struct backend *backend;
static struct exports exports;
static pid_t client;
static int channel;

static void must(CUresult result)
{
	if (result != CUDA_SUCCESS)
		_exit(EXIT_FAILURE);
}

static void be_client(int fd)
{
	CUcontext context;
	CUstream stream;
	CUevent event;
	CUdeviceptr memory;
	struct memory flag;
	char byte;

	if (cuda_driver_load(NULL) < 0)
		_exit(EXIT_FAILURE);
	must(cu.DevicePrimaryCtxRetain(&context, 0));
	must(cu.CtxSetCurrent(context));
	must(cu.StreamCreate(&stream, CU_STREAM_NON_BLOCKING));
	must(cu.MemAlloc(&memory, ALLOCATION_BYTES));
	must(cu.MemsetD8Async(memory, 1, TENSOR_BYTES, stream));
	must(cu.MemsetD8Async(memory + TENSOR_BYTES, 2, TENSOR_BYTES, stream));
	must(cu.StreamSynchronize(stream));
	must(cu.IpcGetMemHandle(&exports.memory, memory));
	must(cu.EventCreate(&event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING));
	must(cu.IpcGetEventHandle(&exports.event, event));

	if (gpu_alloc_pinned(sizeof(uint32_t), &flag, NULL) < 0)
		_exit(EXIT_FAILURE);
	__atomic_store_n((uint32_t *)flag.host, 0, __ATOMIC_SEQ_CST);
	must(cu.StreamWaitValue32(stream, flag.address, 1, CU_STREAM_WAIT_VALUE_GEQ));
	must(cu.EventRecord(event, stream));

	bool talking = write(fd, &exports, sizeof exports) == sizeof exports;

	while (talking && read(fd, &byte, 1) == 1) {
		__atomic_store_n((uint32_t *)flag.host, 1, __ATOMIC_SEQ_CST);
		must(cu.StreamSynchronize(stream));
		talking = write(fd, &byte, 1) == 1;
	}
	_exit(EXIT_SUCCESS);
}

/* The client is forked before this process touches the driver. */
static void set_up(void)
{
	int fds[2];

	ck_assert_int_eq(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, fds), 0);
	client = fork();
	ck_assert_int_ge(client, 0);
	close(fds[client == 0 ? 0 : 1]);
	if (client == 0)
		be_client(fds[1]);
	channel = fds[0];
	ck_assert_int_eq(read(channel, &exports, sizeof exports), sizeof exports);
	backend = open_backend(1, NULL);
}

static void let_client_go_on(void)
{
	char byte = 0;

	ck_assert_int_eq(write(channel, &byte, 1), 1);
	ck_assert_int_eq(read(channel, &byte, 1), 1);
}

static void tear_down(void)
{
	int status;

	let_client_go_on();
	backend->ops->close(backend);
	close(channel);
	ck_assert_int_eq(waitpid(client, &status, 0), client);
	ck_assert_int_eq(status, 0);
}

static void assert_filled(uint64_t address, size_t size, uint8_t value)
{
	struct memory copy;
	size_t same = 0;

	assert_ok(gpu_alloc_pinned(size, &copy, &error));
	assert_ok(CUDA_CALL(&error, MemcpyDtoHAsync, copy.host, address, size, NULL));
	assert_ok(CUDA_CALL(&error, CtxSynchronize));
	while (same < size && ((uint8_t *)copy.host)[same] == value)
		same++;
	ck_assert_uint_eq(same, size);
	gpu_free(&copy);
}

static int import(uint64_t offset, uint64_t size, struct memory *ret)
{
	return backend->device->ops->import_ipc(backend->device, (uint8_t *)&exports.memory, offset, size, ret, &error);
}

static void assert_unmapped(uint64_t address)
{
	CUdeviceptr base;
	size_t size;

	ck_assert_int_ne(cu.MemGetAddressRange(&base, &size, address), CUDA_SUCCESS);
}

START_TEST(two_tensors_of_one_allocation_live_apart)
{
	struct memory ones, twos;

	assert_ok(import(0, TENSOR_BYTES, &ones));
	assert_ok(import(TENSOR_BYTES, TENSOR_BYTES, &twos));
	ck_assert_uint_eq(twos.size, TENSOR_BYTES);
	assert_filled(ones.address, TENSOR_BYTES, 1);
	backend->device->ops->release(backend->device, &ones);
	assert_filled(twos.address, TENSOR_BYTES, 2);
	backend->device->ops->release(backend->device, &twos);
	assert_unmapped(twos.address);
}
END_TEST

START_TEST(a_claim_beyond_the_allocation_is_refused)
{
	struct memory last_byte, refused;

	assert_ok(import(ALLOCATION_BYTES - 1, 1, &last_byte));
	assert_fails(import(0, ALLOCATION_BYTES + 1, &refused), -ERANGE, "allocation of 2097152 bytes");
	assert_fails(import(ALLOCATION_BYTES, 1, &refused), -ERANGE, "offset 2097152");
	assert_fails(import(UINT64_MAX, 2, &refused), -ERANGE, "outside");
	assert_fails(import(2, UINT64_MAX, &refused), -ERANGE, "outside");
	backend->device->ops->release(backend->device, &last_byte);
	assert_unmapped(last_byte.address); /* so no refusal kept it open */
}
END_TEST

START_TEST(a_bad_handle_is_refused)
{
	const uint8_t zeros[IPC_HANDLE_SIZE] = { 0 };
	struct device_event *event;
	struct memory memory;

	assert_fails(backend->device->ops->import_ipc(backend->device, zeros, 0, 1, &memory, &error), -EINVAL,
		     "memory handle");
	assert_fails(backend->device->ops->event_open(backend->device, zeros, &event, &error), -EINVAL, "event handle");
	assert_ok(import(0, 1, &memory));
	backend->device->ops->release(backend->device, &memory);
}
END_TEST

START_TEST(an_event_is_ready_once_its_record_completes)
{
	struct device_event *event;

	assert_ok(backend->device->ops->event_open(backend->device, (uint8_t *)&exports.event, &event, &error));
	ck_assert_int_eq(backend->device->ops->event_ready(backend->device, event, &error), 0);
	let_client_go_on();
	ck_assert_int_eq(backend->device->ops->event_ready(backend->device, event, &error), 1);
	backend->device->ops->event_close(backend->device, event);
}
END_TEST

START_TEST(a_vmm_buffer_is_zeroed_and_its_fd_names_the_same_bytes)
{
	CUmemGenericAllocationHandle handle;
	CUdeviceptr second_view;
	struct memory memory;
	int fd;

	assert_ok(backend->device->ops->create_vmm(backend->device, 100, &memory, &fd, &error));
	ck_assert_uint_ge(memory.size, 100);
	assert_filled(memory.address, memory.size, 0);

	assert_ok(CUDA_CALL(&error, MemImportFromShareableHandle, &handle, (void *)(intptr_t)fd,
			    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
	assert_ok(cuda_map_vmm(handle, memory.size, 0, true, &second_view, &error));
	cu.MemRelease(handle);
	close(fd);
	assert_ok(CUDA_CALL(&error, MemsetD8Async, memory.address, 7, memory.size, NULL));
	assert_ok(CUDA_CALL(&error, CtxSynchronize));
	backend->device->ops->release(backend->device, &memory);
	assert_filled(second_view, memory.size, 7);
	cuda_unmap_vmm(second_view, memory.size);

	assert_fails(backend->device->ops->create_vmm(backend->device, 0, &memory, &fd, &error), -EINVAL, "0 bytes");
	assert_fails(backend->device->ops->create_vmm(backend->device, UINT64_MAX, &memory, &fd, &error), -EINVAL,
		     "bytes");
	assert_fails(backend->device->ops->create_vmm(backend->device, UINT64_C(1) << 50, &memory, &fd, &error),
		     -ENOMEM, "bytes");
}
END_TEST

static void *import_here(void *memory)
{
	return import(0, 1, memory) == 0 ? memory : NULL;
}

static void *release_here(void *memory)
{
	backend->device->ops->release(backend->device, memory);
	return memory;
}

static void call_in_new_thread(void *(*function)(void *), void *argument)
{
	pthread_t thread;
	void *result;

	ck_assert_int_eq(pthread_create(&thread, NULL, function, argument), 0);
	ck_assert_int_eq(pthread_join(thread, &result), 0);
	ck_assert_msg(result, "%s", error.message);
}

START_TEST(any_thread_may_call)
{
	struct memory memory;

	call_in_new_thread(import_here, &memory);
	call_in_new_thread(release_here, &memory);
	assert_unmapped(memory.address);
}
END_TEST

TCase *buffer_tests(void)
{
	TCase *tests = tcase_create("buffers");

	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_test(tests, two_tensors_of_one_allocation_live_apart);
	tcase_add_test(tests, a_claim_beyond_the_allocation_is_refused);
	tcase_add_test(tests, a_bad_handle_is_refused);
	tcase_add_test(tests, an_event_is_ready_once_its_record_completes);
	tcase_add_test(tests, a_vmm_buffer_is_zeroed_and_its_fd_names_the_same_bytes);
	tcase_add_test(tests, any_thread_may_call);
	return tests;
}
