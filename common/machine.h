/* How much of the machine this process may use. `root` goes before the paths of the kernel's files; only tests pass
 * anything but "". */
#pragma once

#include <sched.h>
#include <stdint.h>

#define MACHINE_MAX_NODES 16

/* The bytes that can still be allocated and touched without swapping or being throttled, within every control group
 * that holds this process and on the NUMA nodes that its cpuset allows. Cached files count as free. */
uint64_t machine_free_memory(const char *root);

/* The most memory that this process could ever have: the machine's, or less by a control group's limit. */
uint64_t machine_memory_limit(const char *root);

/* How many of the allowed cores the control groups' quotas pay for, rounded up. */
uint32_t machine_usable_cores(const char *root, const cpu_set_t *allowed);

struct numa_nodes {
	uint32_t count; /* at least 1 */
	uint32_t ids[MACHINE_MAX_NODES];
	uint8_t of_cpu[CPU_SETSIZE]; /* for each core, an index into `ids` */
};

/* Finds the nodes that have an allowed core, and memory that this process may use. More than MACHINE_MAX_NODES count as
 * one. */
void machine_nodes(const cpu_set_t *allowed, struct numa_nodes *ret);
