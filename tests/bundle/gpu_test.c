#include "tests/bundle/gpu_test.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	TEST_TIMEOUT_S = 30
};

CUfunction probe;
CUstream stream;

static pid_t peer;
static int channel = -1;

void expect_result(CUresult expected, CUresult result, const char *call, const char *file, int line)
{
	if (result == expected)
		return;
	/* Printed as well, because Check keeps only the last failure of the two processes. */
	fprintf(stderr, "%s:%d: %s gave %d, not %d\n", file, line, call, result, expected);
	ck_abort_msg("%s:%d: %s gave %d, not %d", file, line, call, result, expected);
}

void gpu_start(void)
{
	struct error err;

	if (probe_open(&probe, &err) < 0)
		ck_abort_msg("%s", err.message);
	OK(cu.StreamCreate(&stream, CU_STREAM_NON_BLOCKING));
}

CUdeviceptr device_alloc(size_t size)
{
	CUdeviceptr address;

	OK(cu.MemAlloc(&address, size));
	return address;
}

uint32_t *pinned_alloc(size_t size, CUdeviceptr *ret_device)
{
	void *host;

	OK(cu.MemHostAlloc(&host, size, CU_MEMHOSTALLOC_DEVICEMAP));
	OK(cu.MemHostGetDevicePointer(ret_device, host, 0));
	return host;
}

uint32_t *register_memfd(int fd, CUdeviceptr *ret_device)
{
	void *host = mmap(NULL, BLOCK_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	ck_assert_ptr_ne(host, MAP_FAILED);
	OK(cu.MemHostRegister(host, BLOCK_BYTES, CU_MEMHOSTREGISTER_DEVICEMAP));
	OK(cu.MemHostGetDevicePointer(ret_device, host, 0));
	return host;
}

CUevent shared_event(void)
{
	CUevent event;

	OK(cu.EventCreate(&event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING));
	return event;
}

CUmemGenericAllocationHandle vmm_create(size_t size)
{
	const CUmemAllocationProp properties = {
		.type = CU_MEM_ALLOCATION_TYPE_PINNED,
		.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
		.location = { .type = CU_MEM_LOCATION_TYPE_DEVICE, .id = 0 },
	};
	CUmemGenericAllocationHandle handle;
	size_t granularity;

	OK(cu.MemGetAllocationGranularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM));
	ck_assert_uint_eq(size % granularity, 0);
	REFUSED(cu.MemCreate(&handle, size + 1, &properties, 0));
	OK(cu.MemCreate(&handle, size, &properties, 0));
	return handle;
}

CUdeviceptr vmm_map(CUmemGenericAllocationHandle handle, size_t size)
{
	struct error err;
	CUdeviceptr address = 0;

	if (cuda_map_vmm(handle, size, 0, true, &address, &err) < 0)
		ck_abort_msg("%s", err.message);
	OK(cu.MemRelease(handle));
	return address;
}

void put_words(CUdeviceptr address, uint32_t first)
{
	uint32_t words[WORDS];

	for (uint32_t i = 0; i < WORDS; i++)
		words[i] = first + i;
	OK(cu.MemcpyHtoDAsync(address, words, sizeof words, stream));
	OK(cu.StreamSynchronize(stream));
}

void add_words(CUdeviceptr address, uint32_t addend)
{
	OK(probe_launch(probe, (struct probe_args){ address, address, WORDS, addend }, stream));
}

void expect_words(CUdeviceptr address, uint32_t first)
{
	uint32_t words[WORDS];

	OK(cu.MemcpyDtoHAsync(words, address, sizeof words, stream));
	OK(cu.StreamSynchronize(stream));
	for (uint32_t i = 0; i < WORDS; i++)
		if (words[i] != first + i)
			ck_abort_msg("word %u is %u, not %u", i, words[i], first + i);
}

uint32_t *close_gate(void)
{
	CUdeviceptr address;
	uint32_t *gate = pinned_alloc(sizeof *gate, &address);

	*gate = 0;
	OK(cu.StreamWaitValue32(stream, address, 1, CU_STREAM_WAIT_VALUE_GEQ));
	return gate;
}

void open_gate(uint32_t *gate)
{
	__atomic_store_n(gate, 1, __ATOMIC_RELEASE);
}

void peer_start(void (*body)(void))
{
	int ends[2];

	ck_assert_int_eq(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends), 0);
	peer = fork();
	ck_assert_int_ge(peer, 0);
	channel = ends[peer == 0];
	close(ends[peer != 0]);
	if (peer == 0) {
		prctl(PR_SET_PDEATHSIG, SIGKILL);
		body();
		_exit(EXIT_SUCCESS);
	}
}

void peer_finish(void)
{
	int status;

	ck_assert_int_eq(waitpid(peer, &status, 0), peer);
	ck_assert_msg(status == 0, "the second process ended with status %#x", status);
}

void peer_signal(int signal)
{
	ck_assert_int_eq(kill(peer, signal), 0);
	ck_assert_int_eq(waitpid(peer, NULL, WUNTRACED | WCONTINUED), peer);
}

void tell(const void *data, size_t size)
{
	ck_assert_msg(send(channel, data, size, MSG_NOSIGNAL) == (ssize_t)size, "the other process has gone");
}

void hear(void *data, size_t size)
{
	ck_assert_msg(recv(channel, data, size, 0) == (ssize_t)size, "the other process has gone");
}

void meet(void)
{
	char byte = 0;

	tell(&byte, 1);
	hear(&byte, 1);
}

/* Sends *fd or, if it is negative, receives it. */
static void pass_fd(int *fd)
{
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof *fd)] = { 0 };
	struct iovec byte = { &(char){ 0 }, 1 };
	struct msghdr message = {
		.msg_iov = &byte, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control
	};
	struct cmsghdr *header = (struct cmsghdr *)control;

	*header =
		(struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof *fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS };
	memcpy(CMSG_DATA(header), fd, sizeof *fd);
	ck_assert_int_eq(*fd < 0 ? recvmsg(channel, &message, 0) : sendmsg(channel, &message, MSG_NOSIGNAL), 1);
	memcpy(fd, CMSG_DATA(header), sizeof *fd);
}

void tell_fd(int fd)
{
	pass_fd(&fd);
	close(fd);
}

int hear_fd(void)
{
	int fd = -1;

	pass_fd(&fd);
	return fd;
}

void tell_memory(CUdeviceptr address)
{
	CUipcMemHandle handle;

	OK(cu.IpcGetMemHandle(&handle, address));
	tell(&handle, sizeof handle);
}

CUdeviceptr hear_memory(void)
{
	CUipcMemHandle handle;
	CUdeviceptr address;

	hear(&handle, sizeof handle);
	OK(cu.IpcOpenMemHandle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
	return address;
}

int run_tests(const char *name, const TTest *const *tests, size_t count, enum fork_status forking)
{
	Suite *suite = suite_create(name);

	for (size_t i = 0; i < count; i++) {
		TCase *tcase = tcase_create(tests[i]->name); /* so that CK_RUN_CASE can pick one */
		tcase_set_timeout(tcase, TEST_TIMEOUT_S);
		tcase_add_test(tcase, tests[i]);
		suite_add_tcase(suite, tcase);
	}
	return run_suite_as(suite, forking);
}
