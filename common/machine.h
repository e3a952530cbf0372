/* How much of the machine this process may use. `root` goes before the paths of the kernel's files; only tests pass
 * anything but "". */
#pragma once

#include <sched.h>
#include <stdint.h>

#define MACHINE_MAX_NODES 16

/* Returns the bytes that can still be allocated and touched without swapping or being throttled, within every control
 * group that holds this process and on the NUMA nodes that its cpuset allows. Cached files count as free. */
uint64_t machine_free_memory(const char *root);

/* Returns the most memory that this process could ever have: the machine's total, or a control group's limit if that is
 * lower. */
uint64_t machine_memory_limit(const char *root);

/* Returns the number of cores in `allowed`, or the control groups' CPU quota in cores, rounded up, if that is lower. */
uint32_t machine_usable_cores(const char *root, const cpu_set_t *allowed);

struct numa_nodes {
	uint32_t count; /* Number of nodes, at least 1. */
	uint32_t ids[MACHINE_MAX_NODES];
	uint8_t of_cpu[CPU_SETSIZE]; /* For each core, the index of its node in `ids`. */
};

/* Finds the NUMA nodes that have both an allowed core and memory that this process may use. If there are more than
 * MACHINE_MAX_NODES, the whole machine is treated as one node. */
void machine_nodes(const cpu_set_t *allowed, struct numa_nodes *ret);
