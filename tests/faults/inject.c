/* Makes allocations and driver calls fail, once for each site. A site is the innermost frames of a call stack. */
#include <dlfcn.h>
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/util.h"
#include "tests/faults/faults.h"

#define SITE_DEPTH 7
#define STACK_DEPTH 24
#define OUT_OF_MEMORY 2 /* as a CUresult */

#if UNDER_ASAN
#define REAL(name) __interceptor_##name
#else
#define REAL(name) __libc_##name
#endif

void *REAL(malloc)(size_t size);
void *REAL(calloc)(size_t count, size_t size);
void *REAL(realloc)(void *block, size_t size);
void *REAL(memalign)(size_t alignment, size_t size);
__typeof__(mmap) __real_mmap64, __wrap_mmap64;
__typeof__(munmap) __real_munmap, __wrap_munmap;
__typeof__(memfd_create) __real_memfd_create, __wrap_memfd_create;
int gpusim_intercept(const char *name, bool *carry_out);

static struct faults *faults;

__attribute__((constructor)) static void attach(void)
{
	const char *path = getenv("MOED_FAULTS");
	int fd = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
	void *shared = __real_mmap64(NULL, sizeof *faults, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0), *frame;

	if (shared == MAP_FAILED)
		abort();
	close(fd);
	backtrace(&frame, 1); /* the first call loads a library */
	faults = shared;
}

/* In a library or a function. */
static bool is_within(void *address, const char *name)
{
	Dl_info info;

	return dladdr(address, &info) &&
	       (strstr(info.dli_fname, name) || (info.dli_sname && strcmp(info.dli_sname, name) == 0));
}

/* libuv aborts when its own tables cannot grow, and libnuma exits. json-c can crash in its parser, and leaks a key when
 * an object cannot grow. The dynamic linker, the driver's insides and what AddressSanitizer asks of each new thread are
 * not moed's. */
static bool is_exempt(void *const *frames, int n)
{
	for (int i = 0; i < n; i++)
		if (is_within(frames[i], "/ld-linux") || is_within(frames[i], "/libcuda.") ||
		    is_within(frames[i], "/libnuma.") || is_within(frames[i], "json_tokener_parse_ex") ||
		    is_within(frames[i], "lh_table_resize") || is_within(frames[i], "pthread_getattr_np"))
			return true;
	return is_within(frames[0], "/libuv.");
}

static bool is_new(uint64_t site)
{
	for (unsigned i = 0; i < faults->n_sites; i++)
		if (faults->sites[i] == site)
			return false;
	return faults->n_sites < MAX_SITES;
}

/* `caller` is the innermost frame that counts. */
static bool should_fail(enum fault kind, void *caller)
{
	static __thread bool looking;
	void *stack[STACK_DEPTH];
	uint64_t site = kind;
	int first = 0;

	if (!faults || faults->armed != kind || looking)
		return false;
	looking = true;
	int n = backtrace(stack, STACK_DEPTH);
	while (first < n - 1 && stack[first] != caller)
		first++;
	for (int i = first; i < MIN(n, first + SITE_DEPTH); i++)
		site = site * 4099 + (uintptr_t)stack[i] % 4096; /* which is the same in each run */

	bool fail = is_new(site) && (kind == FAULT_DRIVER || !is_exempt(stack + first, n - first)) &&
		    atomic_compare_exchange_strong(&faults->armed, &kind, FAULT_NONE);
	if (fail) {
		faults->sites[faults->n_sites++] = site;
		errno = ENOMEM;
	}
	looking = false;
	return fail;
}

#define NO_MEMORY() should_fail(FAULT_MEMORY, __builtin_return_address(0))

void *malloc(size_t size)
{
	return NO_MEMORY() ? NULL : REAL(malloc)(size);
}

void *calloc(size_t nmemb, size_t size)
{
	return NO_MEMORY() ? NULL : REAL(calloc)(nmemb, size);
}

void *realloc(void *ptr, size_t size)
{
	return NO_MEMORY() ? NULL : REAL(realloc)(ptr, size);
}

void *aligned_alloc(size_t alignment, size_t size)
{
	return NO_MEMORY() ? NULL : REAL(memalign)(alignment, size);
}

/* AddressSanitizer's own versions of these two would not come through here. */
void *reallocarray(void *ptr, size_t nmemb, size_t size)
{
	return NO_MEMORY() ? NULL : REAL(realloc)(ptr, nmemb * size);
}

char *strdup(const char *s)
{
	size_t size = strlen(s) + 1;
	char *copy = NO_MEMORY() ? NULL : REAL(malloc)(size);

	return copy ? memcpy(copy, s, size) : NULL;
}

void *__wrap_mmap64(void *address, size_t size, int protection, int flags, int fd, off_t offset)
{
	void *mapping = NO_MEMORY() ? MAP_FAILED : __real_mmap64(address, size, protection, flags, fd, offset);

	faults->mapped_bytes += mapping == MAP_FAILED || (flags & MAP_FIXED) ? 0 : (long)size;
	return mapping;
}

int __wrap_munmap(void *address, size_t size)
{
	faults->mapped_bytes -= (long)size;
	return __real_munmap(address, size);
}

int __wrap_memfd_create(const char *name, unsigned flags)
{
	return NO_MEMORY() ? -1 : __real_memfd_create(name, flags);
}

static bool is_among(const char *name, const char *list)
{
	const char *found = strstr(list, name);

	return found && found[strlen(name)] == ' ';
}

/* A real driver that reports an error from a wait has waited, and one that cannot release has no other way to. */
int gpusim_intercept(const char *name, bool *carry_out)
{
	static const char taking[] =
		"cuMemAlloc cuMemHostAlloc cuMemHostRegister cuMemCreate cuMemAddressReserve cuMemMap "
		"cuIpcOpenMemHandle cuIpcOpenEventHandle cuEventCreate cuStreamCreate cuModuleLoadData "
		"cuDevicePrimaryCtxRetain ";
	static const char giving[] =
		"cuMemFree cuMemFreeHost cuMemHostUnregister cuMemRelease cuMemAddressFree cuMemUnmap "
		"cuIpcCloseMemHandle cuEventDestroy cuStreamDestroy cuModuleUnload "
		"cuDevicePrimaryCtxRelease ";
	bool fail = should_fail(FAULT_DRIVER, __builtin_return_address(0));

	*carry_out =
		is_among(name, giving) || is_among(name, "cuStreamSynchronize cuEventSynchronize cuCtxSetCurrent ");
	faults->driver_objects += (!fail && is_among(name, taking)) - is_among(name, giving);
	return fail ? OUT_OF_MEMORY : 0;
}
