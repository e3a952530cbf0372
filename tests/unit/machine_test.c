/* On made-up files of the kernel's. */
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common/machine.h"
#include "tests/support/suite.h"
#include "tests/support/synth.h"

static char root[] = "/tmp/moed-machine-XXXXXX";

static void put(const char *name, const char *text)
{
	char path[PATH_MAX];

	snprintf(path, sizeof path, "%s/%s", root, name);
	for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = '\0';
		mkdir(path, 0700);
	}

	FILE *file = fopen(path, "w");
	ck_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void set_up(void)
{
	ck_assert_ptr_nonnull(mkdtemp(root));
	put("proc/meminfo", "MemTotal:  9000 kB\nMemFree:  10 kB\nMemAvailable:    8000 kB\n");
}

static void tear_down(void)
{
	test_remove_folder(root);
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

int main(void)
{
	Suite *suite = suite_create("machine");
	TCase *tests = tcase_create("memory");

	tcase_add_checked_fixture(tests, set_up, tear_down);
	tcase_add_test(tests, without_a_limit_the_machines_memory_counts);
	tcase_add_test(tests, the_tightest_group_above_counts_and_its_cache_is_free);
	tcase_add_test(tests, a_container_may_see_its_group_of_version_1_as_the_top);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
