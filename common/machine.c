#include "common/machine.h"

#include <inttypes.h>
#include <limits.h>
#include <numa.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

#include "common/file.h"
#include "common/util.h"

#define UNLIMITED UINT64_MAX

/* The names of a control group's memory files and counters, first in version 2 and then in version 1. */
static const struct hierarchy {
	const char *limit, *throttle, *usage, *cache[2];
} hierarchies[] = {
	{ "memory.max", "memory.high", "memory.current", { "active_file ", "inactive_file " } },
	{ "memory.limit_in_bytes", NULL, "memory.usage_in_bytes", { "total_active_file ", "total_inactive_file " } },
};

/* Appends this process's group to the path of the mount. Lines read "id:controllers:group". */
static void find_group(const char *root, const char *controller, char path[PATH_MAX])
{
	char listing[PATH_MAX], line[PATH_MAX];

	snprintf(listing, sizeof listing, "%s/proc/self/cgroup", root);

	FILE *file = fopen(listing, "re");
	if (!file)
		return;
	while (fgets(line, sizeof line, file)) {
		char *rest = line;

		strsep(&rest, ":");
		char *controllers = strsep(&rest, ":");
		for (const char *name; rest && (name = strsep(&controllers, ","));)
			if (strcmp(name, controller) == 0)
				snprintf(path + strlen(path), PATH_MAX - strlen(path), "%.*s", (int)strcspn(rest, "\n"),
					 rest);
	}
	fclose(file);
}

static uint64_t limit_of_group(const struct hierarchy *hierarchy, const char *group)
{
	return file_read_number(group, hierarchy->limit, "", UNLIMITED);
}

static uint64_t free_in_group(const struct hierarchy *hierarchy, const char *group)
{
	uint64_t limit = limit_of_group(hierarchy, group);
	uint64_t usage = file_read_number(group, hierarchy->usage, "", 0);

	/* Past this second limit a process is not killed, but it is slowed to a crawl. */
	const uint64_t throttle =
		hierarchy->throttle ? file_read_number(group, hierarchy->throttle, "", UNLIMITED) : UNLIMITED;

	limit = MIN(limit, throttle);
	for (size_t i = 0; i < ARRAY_SIZE(hierarchy->cache); i++) {
		uint64_t cached = file_read_number(group, "memory.stat", hierarchy->cache[i], 0);

		usage -= MIN(usage, cached);
	}
	return limit == UNLIMITED ? UNLIMITED : limit - MIN(limit, usage);
}

/* Returns the smallest result of measure() for this process's control group and its ancestors, in both versions. */
static uint64_t least_of_groups(const char *root, const char *controller,
				uint64_t (*measure)(const struct hierarchy *hierarchy, const char *group))
{
	uint64_t least = UNLIMITED;

	for (size_t old = 0; old < ARRAY_SIZE(hierarchies); old++) {
		char group[PATH_MAX];
		const char *top = group + snprintf(group, sizeof group, "%s/sys/fs/cgroup%s%s", root, old ? "/" : "",
						   old ? controller : "");

		find_group(root, old ? controller : "", group);
		for (char *end = strchr(group, '\0'); end && end >= top; end = strrchr(group, '/')) {
			*end = '\0';

			uint64_t room = measure(&hierarchies[old], group);
			least = MIN(least, room);
		}
	}
	return least;
}

/* Returns whether a NUMA node has memory that the cpuset lets this process use. */
static bool is_usable(int node)
{
	return numa_bitmask_isbitset(numa_all_nodes_ptr, node);
}

/* A node has no MemAvailable of its own, and numa_node_size64() counts cached files as used. So this adds up what is
 * free or can be reclaimed. */
static uint64_t free_on_node(const char *root, int id)
{
	static const char *const kinds[] = { "MemFree", "Active(file)", "Inactive(file)", "SReclaimable" };
	char name[64], key[64];
	uint64_t sum = 0;

	snprintf(name, sizeof name, "sys/devices/system/node/node%d/meminfo", id);
	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		snprintf(key, sizeof key, "Node %d %s:", id, kinds[i]);
		sum += file_read_number(root, name, key, 0) << 10;
	}
	return sum;
}

static uint64_t free_on_usable_nodes(const char *root)
{
	uint64_t sum = 0;

	if ((int)numa_bitmask_weight(numa_all_nodes_ptr) >= numa_num_configured_nodes())
		return UNLIMITED;
	for (int id = 0; id <= numa_max_node(); id++)
		sum += is_usable(id) ? free_on_node(root, id) : 0;
	return sum ? sum : UNLIMITED; /* A sandbox may hide the nodes' files. */
}

uint64_t machine_free_memory(const char *root)
{
	const uint64_t available = file_read_number(root, "proc/meminfo", "MemAvailable:", UNLIMITED >> 10) << 10;
	const uint64_t in_groups = least_of_groups(root, "memory", free_in_group),
		       on_nodes = free_on_usable_nodes(root);

	return MIN(available, MIN(in_groups, on_nodes));
}

uint64_t machine_memory_limit(const char *root)
{
	const uint64_t total = file_read_number(root, "proc/meminfo", "MemTotal:", UNLIMITED >> 10) << 10;
	const uint64_t allowed = least_of_groups(root, "memory", limit_of_group);

	return MIN(total, allowed);
}

/* Version 2 has "QUOTA PERIOD" in one file. Without a quota it says "max", and version 1 says -1. */
static uint64_t cores_in_group(const struct hierarchy *hierarchy, const char *group)
{
	const bool old = hierarchy != hierarchies;
	const uint64_t quota = file_read_number(group, old ? "cpu.cfs_quota_us" : "cpu.max", "", UNLIMITED);
	char before_period[32];

	snprintf(before_period, sizeof before_period, "%" PRIu64 " ", quota);

	const uint64_t period =
		file_read_number(group, old ? "cpu.cfs_period_us" : "cpu.max", old ? "" : before_period, 0);
	return quota == UNLIMITED || period == 0 ? UNLIMITED : DIV_ROUND_UP(quota, period);
}

uint32_t machine_usable_cores(const char *root, const cpu_set_t *allowed)
{
	const uint64_t cores = CPU_COUNT(allowed), paid = least_of_groups(root, "cpu", cores_in_group);

	return MAX(MIN(cores, paid), 1);
}

void machine_nodes(const cpu_set_t *allowed, struct numa_nodes *ret)
{
	uint32_t count = 0;

	*ret = (struct numa_nodes){ .count = 1 };
	if (numa_num_configured_nodes() < 2)
		return;

	struct bitmask *cpus = numa_allocate_cpumask();
	for (int id = 0; id <= numa_max_node() && count <= MACHINE_MAX_NODES; id++) {
		bool has_core = false;

		if (!is_usable(id) || numa_node_to_cpus(id, cpus) < 0)
			continue;
		for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++) {
			if (CPU_ISSET(cpu, allowed) && numa_bitmask_isbitset(cpus, cpu)) {
				ret->of_cpu[cpu] = count;
				has_core = true;
			}
		}
		if (has_core && count++ < MACHINE_MAX_NODES)
			ret->ids[count - 1] = id;
	}
	numa_free_cpumask(cpus);
	ret->count = count == 0 || count > MACHINE_MAX_NODES ? 1 : count;
}
