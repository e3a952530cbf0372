#include "kernels/cpu/pages.h"

#include <inttypes.h>
#include <numa.h>
#include <numaif.h>
#include <sys/mman.h>
#include <unistd.h>

#define MIB ((uint64_t)1 << 20)

static int explain_failure(uint64_t size, struct error *err)
{
	return error_errno(err, "cannot allocate %" PRIu64 " MiB", DIV_ROUND_UP(size, MIB));
}

int pages_map(uint64_t size, struct memory *ret, struct error *err)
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
	if (mprotect(data, size, PROT_READ | PROT_WRITE) < 0) {
		int r = explain_failure(size, err);

		munmap(data - page, guarded);
		return r;
	}
	madvise(data, size, MADV_HUGEPAGE); /* A refusal costs only speed. */
	*ret = (struct memory){ (uintptr_t)data, size, MEMORY_OWN, data };
	return 0;
}

void pages_unmap(const struct memory *memory)
{
	const size_t page = sysconf(_SC_PAGESIZE);

	if (memory->kind == MEMORY_OWN) {
		arena_unpoison(memory->host, memory->size);
		munmap((char *)memory->host - page, memory->size + 2 * page);
	}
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
