/* Why a GPU cannot be used, on made-up files of the kernel's. */
#include <stdio.h>
#include <unistd.h>

#include "common/nvidia.h"
#include "tests/support/suite.h"
#include "tests/unit/fake_root.h"

static struct nvidia_fault fault;

static void add_device(const char *address, const char *vendor, const char *class, const char *driver)
{
	char path[256], target[64];

	snprintf(path, sizeof path, "sys/bus/pci/devices/%s/vendor", address);
	put(path, vendor);
	snprintf(path, sizeof path, "sys/bus/pci/devices/%s/class", address);
	put(path, class);
	snprintf(path, sizeof path, "%s/sys/bus/pci/devices/%s/driver", root, address);
	snprintf(target, sizeof target, "../../../bus/pci/drivers/%s", driver ? driver : "");
	ck_assert(!driver || symlink(target, path) == 0);
}

static void add_gpu(const char *address, const char *driver)
{
	add_device(address, "0x10de\n", "0x030200\n", driver);
}

static void expect_fault(const char *cause, const char *remedy)
{
	ck_assert(nvidia_diagnose(root, &fault));
	ck_assert_msg(strstr(fault.cause, cause) && strstr(fault.remedy, remedy), "%s; %s", fault.cause, fault.remedy);
}

static void set_up(void)
{
	make_root();
	unsetenv("CUDA_VISIBLE_DEVICES");
}

START_TEST(other_devices_are_no_gpu_for_moed)
{
	ck_assert(!nvidia_diagnose(root, &fault));
	add_device("0000:00:02.0", "0x8086\n", "0x030000\n", "i915");
	add_device("0000:01:00.1", "0x10de\n", "0x040300\n", "snd_hda_intel");
	add_gpu("0000:02:00.0", "vfio-pci");
	ck_assert(!nvidia_diagnose(root, &fault));
}
END_TEST

START_TEST(a_missing_or_foreign_kernel_driver_is_named)
{
	add_gpu("0000:02:00.0", NULL);
	expect_fault("no kernel driver has taken the GPU at 0000:02:00.0", "install");
	add_gpu("0000:01:00.0", "nouveau");
	expect_fault("0000:01:00.0 has the kernel driver nouveau", "install");
	add_gpu("0000:03:00.0", "nvidia");
	expect_fault("/dev/nvidiactl", "nvidia-smi");
}
END_TEST

START_TEST(each_missing_node_is_named_and_then_the_library)
{
	add_gpu("0000:01:00.0", "nvidia");
	expect_fault("cannot open /dev/nvidiactl: No such file", "--gpus all");
	put("dev/nvidiactl", "");
	expect_fault("/dev/nvidiaN", "nvidia-smi");
	put("dev/nvidia0/unopenable", "");
	expect_fault("/dev/nvidiaN: Is a directory", "kernel's log");
	put("dev/nvidia3", "");
	expect_fault("/dev/nvidia-uvm", "nvidia-modprobe -u");
	put("dev/nvidia-uvm", "");
	expect_fault("", "libcuda.so.1");
	ck_assert_str_eq(fault.cause, "");
}
END_TEST

START_TEST(nodes_show_a_gpu_where_the_bus_is_hidden)
{
	put("dev/nvidiactl", "");
	expect_fault("/dev/nvidiaN", "nvidia-smi");
}
END_TEST

START_TEST(gpus_that_are_hidden_on_purpose_are_no_fault)
{
	add_gpu("0000:01:00.0", NULL);
	setenv("CUDA_VISIBLE_DEVICES", "", 1);
	ck_assert(!nvidia_diagnose(root, &fault));
	setenv("CUDA_VISIBLE_DEVICES", "-1", 1);
	ck_assert(!nvidia_diagnose(root, &fault));
	setenv("CUDA_VISIBLE_DEVICES", "0", 1);
	ck_assert(nvidia_diagnose(root, &fault));
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("nvidia");
	TCase *tests = tcase_create("diagnosis");

	tcase_add_checked_fixture(tests, set_up, remove_root);
	tcase_add_test(tests, other_devices_are_no_gpu_for_moed);
	tcase_add_test(tests, a_missing_or_foreign_kernel_driver_is_named);
	tcase_add_test(tests, each_missing_node_is_named_and_then_the_library);
	tcase_add_test(tests, nodes_show_a_gpu_where_the_bus_is_hidden);
	tcase_add_test(tests, gpus_that_are_hidden_on_purpose_are_no_fault);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
