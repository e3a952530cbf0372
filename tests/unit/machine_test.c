/* On made-up files of the kernel's. */
#include <numa.h>

#include "common/machine.h"
#include "common/util.h"
#include "tests/support/suite.h"
#include "tests/unit/fake_root.h"

static void set_up(void)
{
	make_root();
	put("proc/meminfo", "MemTotal:  9000 kB\nMemFree:  10 kB\nMemAvailable:    8000 kB\n");
}

START_TEST(without_a_limit_the_machines_memory_counts)
{
	ck_assert_uint_eq(machine_free_memory(root), 8000 * 1024);
	put("proc/self/cgroup", "0::/a\n");
	put("sys/fs/cgroup/a/memory.max", "max\n");
	put("sys/fs/cgroup/a/memory.current", "100\n");
	ck_assert_uint_eq(machine_free_memory(root), 8000 * 1024);
}
END_TEST

START_TEST(the_tightest_group_above_counts_and_its_cache_is_free)
{
	put("proc/self/cgroup", "0::/a/b\n");
	put("sys/fs/cgroup/a/b/memory.max", "5000\n");
	ck_assert_uint_eq(machine_free_memory(root), 5000);
	put("sys/fs/cgroup/a/memory.max", "6000\n");
	put("sys/fs/cgroup/a/memory.current", "5500\n");
	put("sys/fs/cgroup/a/memory.stat", "anon 5200\ninactive_file 200\nactive_file 100\n");
	ck_assert_uint_eq(machine_free_memory(root), 800);
	put("sys/fs/cgroup/a/memory.current", "7000\n");
	ck_assert_uint_eq(machine_free_memory(root), 0);
	ck_assert_uint_eq(machine_memory_limit(root), 5000);
}
END_TEST

START_TEST(the_limit_at_which_a_group_is_throttled_counts_too)
{
	put("proc/self/cgroup", "0::/a/b\n");
	put("sys/fs/cgroup/a/memory.max", "max\n");
	put("sys/fs/cgroup/a/memory.high", "4000\n");
	put("sys/fs/cgroup/a/memory.current", "1000\n");
	put("sys/fs/cgroup/a/b/memory.high", "max\n");
	ck_assert_uint_eq(machine_free_memory(root), 3000);
	put("sys/fs/cgroup/a/memory.max", "3500\n");
	ck_assert_uint_eq(machine_free_memory(root), 2500);
}
END_TEST

START_TEST(a_container_may_see_its_group_of_version_1_as_the_top)
{
	put("proc/self/cgroup", "5:cpu,cpuacct:/x\n4:blkio,memory:/docker/1\n0::/\n");
	put("sys/fs/cgroup/memory/memory.limit_in_bytes", "3000\n");
	put("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
	ck_assert_uint_eq(machine_free_memory(root), 2000);
	put("sys/fs/cgroup/memory/docker/1/memory.limit_in_bytes", "1500\n");
	ck_assert_uint_eq(machine_free_memory(root), 1500);
}
END_TEST

static cpu_set_t cores(unsigned first, unsigned last)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	for (unsigned cpu = first; cpu <= last; cpu++)
		CPU_SET(cpu, &set);
	return set;
}

START_TEST(cores_are_the_fewer_of_those_allowed_and_those_paid_for)
{
	const cpu_set_t eight = cores(4, 11);

	put("proc/self/cgroup", "0::/a/b\n");
	put("sys/fs/cgroup/a/b/cpu.max", "max 100000\n");
	ck_assert_uint_eq(machine_usable_cores(root, &eight), 8);
	put("sys/fs/cgroup/a/b/cpu.max", "2000000 100000\n");
	ck_assert_uint_eq(machine_usable_cores(root, &eight), 8);
	put("sys/fs/cgroup/a/cpu.max", "125000 50000\n");
	ck_assert_uint_eq(machine_usable_cores(root, &eight), 3);
	put("sys/fs/cgroup/cpu.max", "1000 100000\n");
	ck_assert_uint_eq(machine_usable_cores(root, &eight), 1);
}
END_TEST

START_TEST(a_quota_of_version_1_counts_too)
{
	const cpu_set_t eight = cores(0, 7);

	put("proc/self/cgroup", "6:cpuset:/y\n5:cpu,cpuacct:/x\n");
	put("sys/fs/cgroup/cpu/x/cpu.cfs_period_us", "100000\n");
	put("sys/fs/cgroup/cpu/x/cpu.cfs_quota_us", "-1\n");
	ck_assert_uint_eq(machine_usable_cores(root, &eight), 8);
	put("sys/fs/cgroup/cpu/x/cpu.cfs_quota_us", "200000\n");
	ck_assert_uint_eq(machine_usable_cores(root, &eight), 2);
}
END_TEST

/* These stand in for libnuma's view of the machine, as bit masks. */
static unsigned long nodes_with_memory = 1, cores_of_node[4];

int numa_max_node(void)
{
	return ARRAY_SIZE(cores_of_node) - 1;
}

int numa_num_configured_nodes(void)
{
	return __builtin_popcountl(nodes_with_memory);
}

int numa_node_to_cpus(int node, struct bitmask *cpus)
{
	numa_bitmask_clearall(cpus)->maskp[0] = cores_of_node[node];
	return 0;
}

static void allow_nodes(unsigned long nodes)
{
	numa_bitmask_clearall(numa_all_nodes_ptr)->maskp[0] = nodes;
}

/* Node 1 has no memory, and node 3 no cores. */
START_TEST(nodes_count_if_they_have_memory_and_an_allowed_core)
{
	const cpu_set_t all = cores(0, 15), some = cores(4, 7);
	struct numa_nodes nodes;

	machine_nodes(&all, &nodes);
	ck_assert_uint_eq(nodes.count, 1);

	allow_nodes(nodes_with_memory = 0xd);
	cores_of_node[0] = 0x0f0f;
	cores_of_node[1] = 0x8000;
	cores_of_node[2] = 0x70f0;
	machine_nodes(&all, &nodes);
	ck_assert(nodes.count == 2 && nodes.ids[0] == 0 && nodes.ids[1] == 2);
	ck_assert(nodes.of_cpu[9] == 0 && nodes.of_cpu[4] == 1 && nodes.of_cpu[14] == 1);
	machine_nodes(&some, &nodes);
	ck_assert(nodes.count == 1 && nodes.ids[0] == 2 && nodes.of_cpu[4] == 0);
}
END_TEST

START_TEST(only_the_nodes_that_the_cpuset_allows_count)
{
	const cpu_set_t all = cores(0, 7);
	struct numa_nodes nodes;

	cores_of_node[0] = 0x0f;
	cores_of_node[1] = 0xf0;
	put("sys/devices/system/node/node0/meminfo", "Node 0 MemFree:   5000 kB\n");
	put("sys/devices/system/node/node1/meminfo",
	    "Node 1 MemTotal:   4000 kB\nNode 1 MemFree:   100 kB\nNode 1 Active(anon):  3000 kB\n"
	    "Node 1 Active(file):   20 kB\nNode 1 Inactive(file):   3 kB\n");
	allow_nodes(nodes_with_memory = 0x3);
	machine_nodes(&all, &nodes);
	ck_assert(nodes.count == 2 && machine_free_memory(root) == UINT64_C(8000) * 1024);

	allow_nodes(0x2);
	machine_nodes(&all, &nodes);
	ck_assert(nodes.count == 1 && nodes.ids[0] == 1);
	ck_assert_uint_eq(machine_free_memory(root), 123 * 1024);
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("machine");
	TCase *tests = tcase_create("limits");

	tcase_add_checked_fixture(tests, set_up, remove_root);
	tcase_add_test(tests, without_a_limit_the_machines_memory_counts);
	tcase_add_test(tests, the_tightest_group_above_counts_and_its_cache_is_free);
	tcase_add_test(tests, the_limit_at_which_a_group_is_throttled_counts_too);
	tcase_add_test(tests, a_container_may_see_its_group_of_version_1_as_the_top);
	tcase_add_test(tests, cores_are_the_fewer_of_those_allowed_and_those_paid_for);
	tcase_add_test(tests, a_quota_of_version_1_counts_too);
	tcase_add_test(tests, nodes_count_if_they_have_memory_and_an_allowed_core);
	tcase_add_test(tests, only_the_nodes_that_the_cpuset_allows_count);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
