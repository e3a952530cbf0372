/* Large zeroed allocations, on huge pages where the system grants them: streaming weights through 4 KiB pages costs a
 * TLB miss every 64 cache lines. Memory becomes resident only when it is touched. An inaccessible guard page lies on
 * either side, so that an overrun faults and cannot reach a neighbouring mapping, such as a client's buffer. */
#pragma once

#include <stdbool.h>

#include "kernels/arena.h"
#include "kernels/device.h"

#define HUGE_PAGE_SIZE ((size_t)2 << 20)

/* Refuses more than the machine's memory, whatever the kernel would promise. */
int pages_map(uint64_t size, struct memory *ret, struct error *err);

/* Makes a memfd, and maps it. */
int pages_map_shared(uint64_t size, struct memory *ret, struct error *err);

/* Asks for huge pages under shared memory that is still untouched. Few systems give them to a memfd by themselves. */
void pages_gather(const struct memory *shared);

/* Makes shared memory read-only for good, in every process. */
int pages_seal(const struct memory *shared, struct error *err);

/* Maps another process's sealed memory, and leaves the descriptor to the caller. */
int pages_map_sealed(int fd, struct memory *ret, struct error *err);

/* Frees memory from the functions above. It leaves other memory alone, and a zeroed struct too. */
void pages_unmap(const struct memory *memory);

/* Asks for untouched memory to be placed on a NUMA node. Returns a negative errno if the system refuses. */
int pages_prefer_node(void *data, size_t size, unsigned node);

/* Whether this process was told where to put its memory, as by numactl. */
bool pages_have_policy(void);
