#include "kernels/cpu/pages.h"

#include <fcntl.h>
#include <inttypes.h>
#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define MIB ((uint64_t)1 << 20)

/* Linux has had this since 6.1, and older C libraries lack its name. */
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* Unlike F_SEAL_WRITE, this kind allows a read-only shared mapping on every kernel. */
#define ALL_SEALS (F_SEAL_FUTURE_WRITE | F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)

static int explain_failure(uint64_t size, struct error *err)
{
	return error_errno(err, "cannot allocate %" PRIu64 " MiB", DIV_ROUND_UP(size, MIB));
}

/* Gives inaccessible addresses that start on a huge page, between the guard pages. */
static int reserve(uint64_t size, struct memory *ret, struct error *err)
{
	uint64_t page = sysconf(_SC_PAGESIZE), machine = page * sysconf(_SC_PHYS_PAGES);

	if (size > machine)
		return error_set(err, -ENOMEM, "%" PRIu64 " MiB are needed, but this machine has %" PRIu64 " MiB",
				 size / MIB, machine / MIB);

	/* Only the start is aligned. Rounding the end up too would double the footprint of a small layer. */
	size = ROUND_UP(size, page);

	const size_t guarded = size + 2 * page;
	char *mapping = mmap(NULL, guarded + HUGE_PAGE_SIZE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (mapping == MAP_FAILED)
		return explain_failure(size, err);

	const size_t head = -(uintptr_t)(mapping + page) % HUGE_PAGE_SIZE;
	if (head)
		munmap(mapping, head);
	munmap(mapping + head + guarded, HUGE_PAGE_SIZE - head);

	char *data = mapping + head + page;
	*ret = (struct memory){ (uintptr_t)data, size, MEMORY_OWN, data };
	return 0;
}

/* With a descriptor of -1 the memory is private. */
static int map(int fd, int protection, uint64_t size, struct memory *ret, struct error *err)
{
	const int flags = MAP_FIXED | (fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
	struct memory memory;

	int r = reserve(size, &memory, err);
	if (r < 0)
		return r;
	if (mmap(memory.host, memory.size, protection, flags, fd, 0) == MAP_FAILED) {
		r = explain_failure(size, err);
		pages_unmap(&memory);
		return r;
	}
	madvise(memory.host, memory.size, MADV_HUGEPAGE); /* A refusal costs only speed. */
	*ret = memory;
	return 0;
}

int pages_map(uint64_t size, struct memory *ret, struct error *err)
{
	return map(-1, PROT_READ | PROT_WRITE, size, ret, err);
}

int pages_map_shared(uint64_t size, struct memory *ret, struct error *err)
{
	const int fd = memfd_create("moed-weights", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (fd < 0)
		return error_errno(err, "cannot make a memfd; --direct keeps a file open for each layer and adapter");

	int r = ftruncate(fd, (off_t)size) < 0 ? explain_failure(size, err)
					       : map(fd, PROT_READ | PROT_WRITE, size, ret, err);
	if (r < 0) {
		close(fd);
		return r;
	}
	ret->kind = MEMORY_OWN_SHARED;
	ret->origin = (uint64_t)fd;
	return 0;
}

/* The kernel gathers only a range that has a page, and takes the NUMA node from that page. */
void pages_gather(const struct memory *shared)
{
	char *const start = shared->host;

	for (size_t at = 0; at + HUGE_PAGE_SIZE <= shared->size; at += HUGE_PAGE_SIZE) {
		start[at] = 0;
		if (madvise(start + at, HUGE_PAGE_SIZE, MADV_COLLAPSE) < 0 && errno != EAGAIN)
			return;
	}
}

int pages_seal(const struct memory *shared, struct error *err)
{
	if (mprotect(shared->host, shared->size, PROT_READ) < 0 ||
	    fcntl((int)shared->origin, F_ADD_SEALS, ALL_SEALS) < 0)
		return error_errno(err, "cannot seal the weights, for which --direct needs Linux 5.1");
	return 0;
}

int pages_map_sealed(int fd, struct memory *ret, struct error *err)
{
	struct stat status;

	if (fstat(fd, &status) < 0)
		return error_errno(err, "cannot examine the weights' descriptor");

	int r = map(fd, PROT_READ, (uint64_t)status.st_size, ret, err);
	if (r == 0)
		madvise(ret->host, ret->size, MADV_DONTFORK); /* A child would keep revoked weights alive, uncounted. */
	return r;
}

void pages_unmap(const struct memory *memory)
{
	const size_t page = sysconf(_SC_PAGESIZE);

	if (memory->kind == MEMORY_OWN || memory->kind == MEMORY_OWN_SHARED) {
		arena_unpoison(memory->host, memory->size);
		munmap((char *)memory->host - page, memory->size + 2 * page);
	}
	if (memory->kind == MEMORY_OWN_SHARED)
		close((int)memory->origin);
}

int pages_prefer_node(void *data, size_t size, unsigned node)
{
	struct bitmask *nodes = numa_bitmask_setbit(numa_allocate_nodemask(), node);
	int r = mbind(data, size, MPOL_PREFERRED, nodes->maskp, nodes->size + 1, 0) < 0 ? -errno : 0;

	numa_free_nodemask(nodes);
	return r;
}

bool pages_have_policy(void)
{
	int mode = MPOL_DEFAULT;

	get_mempolicy(&mode, NULL, 0, NULL, 0);
	return mode != MPOL_DEFAULT;
}
