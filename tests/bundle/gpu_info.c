/* usage: gpu_info [--hold]
 *
 * Describes the first GPU and its driver, for the head of the bundle's report. With --hold it keeps a context there
 * instead, until it is killed: a driver may shut down a GPU that nobody uses, and take seconds to start it again. */
#include <gnu/libc-version.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "tests/bundle/probe_launch.h"

static void print_attribute(const char *label, CUdevice_attribute attribute, const char *zero, const char *other)
{
	int value;

	if (cu.DeviceGetAttribute(&value, attribute, 0) != CUDA_SUCCESS)
		printf("%s: unknown\n", label);
	else if (zero)
		printf("%s: %s\n", label, value ? other : zero);
	else
		printf("%s: %d\n", label, value);
}

static int print_card(struct error *err)
{
	char name[256];
	int major, minor, version;

	if (cuda_driver_load(err) < 0 || CUDA_CALL(err, DeviceGetName, name, sizeof name, 0) < 0 ||
	    CUDA_CALL(err, DeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 0) < 0 ||
	    CUDA_CALL(err, DeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0) < 0 ||
	    CUDA_CALL(err, DriverGetVersion, &version) < 0)
		return err->code;
	printf("card: %s, compute capability %d.%d\n", name, major, minor);
	printf("driver: CUDA %d.%d\n", version / 1000, version % 1000 / 10);
	print_attribute("multiprocessors", CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, NULL, NULL);
	print_attribute("compute mode", CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, "default",
			"exclusive or prohibited, so two processes need MPS");
	return 0;
}

static int print_context(struct error *err)
{
	CUfunction probe;
	size_t free, total;

	if (probe_open(&probe, err) < 0 || CUDA_CALL(err, MemGetInfo, &free, &total) < 0)
		return err->code;
	printf("memory: %zu of %zu MiB free\n", free >> 20, total >> 20);
	print_attribute("MPS", CU_DEVICE_ATTRIBUTE_MPS_ENABLED, "off", "on");
	return 0;
}

/* In an exclusive compute mode this context would lock every other out. */
static int hold_context(struct error *err)
{
	CUfunction probe;
	int mode;

	if (cuda_driver_load(err) < 0 ||
	    CUDA_CALL(err, DeviceGetAttribute, &mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, 0) < 0)
		return err->code;
	if (mode != CU_COMPUTEMODE_DEFAULT)
		return 0;
	if (probe_open(&probe, err) < 0)
		return err->code;
	pause();
	return 0;
}

static int describe(struct error *err)
{
	printf("glibc: %s\n", gnu_get_libc_version());
	return print_card(err) < 0 ? err->code : print_context(err);
}

int main(int argc, char **argv)
{
	const bool hold = argc == 2 && strcmp(argv[1], "--hold") == 0;
	struct error err = { 0 };

	setlinebuf(stdout);
	if ((hold ? hold_context(&err) : describe(&err)) < 0) {
		fprintf(stderr, "gpu_info: %s\n", err.message);
		return EXIT_FAILURE;
	}
	return EXIT_SUCCESS;
}
