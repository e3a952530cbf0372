#include "common/nvidia.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/file.h"
#include "common/log.h"
#include "common/util.h"

#define PCI_VENDOR_NVIDIA 0x10de
#define PCI_CLASS_DISPLAY 0x03 /* A card's sound and USB functions, and NVSwitches, have other classes. */

#define IN_A_CONTAINER ", or give a container the GPU with `--gpus all`"

/* The device nodes that CUDA opens. A container has only the nodes of its own GPUs, so any one of those will do. */
static const struct device_node {
	const char *pattern, *name, *remedy;
} device_nodes[] = {
	{ "/dev/nvidiactl", "/dev/nvidiactl", "run `sudo nvidia-smi` to make it" IN_A_CONTAINER },
	{ "/dev/nvidia[0-9]*", "the GPU's /dev/nvidiaN", "run `sudo nvidia-smi` to make it" IN_A_CONTAINER },
	{ "/dev/nvidia-uvm", "/dev/nvidia-uvm", "run `sudo nvidia-modprobe -u -c 0`" },
};

struct pci_gpu {
	char address[32];
	char driver[32]; /* Name of the kernel driver; empty if none is bound. */
};

static glob_t find_paths(const char *root, const char *pattern)
{
	char path[PATH_MAX];
	glob_t found = { 0 };

	snprintf(path, sizeof path, "%s%s", root, pattern);
	glob(path, 0, NULL, &found);
	return found;
}

static bool read_gpu(const char *folder, struct pci_gpu *ret)
{
	char path[PATH_MAX], link[PATH_MAX] = "";

	if (file_read_number(folder, "vendor", "", 0) != PCI_VENDOR_NVIDIA ||
	    file_read_number(folder, "class", "", 0) >> 16 != PCI_CLASS_DISPLAY)
		return false;
	snprintf(path, sizeof path, "%s/driver", folder);

	const bool bound = readlink(path, link, sizeof link - 1) > 0;
	snprintf(ret->address, sizeof ret->address, "%.31s", basename(folder));
	snprintf(ret->driver, sizeof ret->driver, "%.31s", bound ? basename(link) : "");
	return true;
}

/* Finds an NVIDIA GPU that is not kept for virtual machines, and prefers one that NVIDIA's driver has taken. */
static bool find_gpu(const char *root, struct pci_gpu *ret)
{
	glob_t devices = find_paths(root, "/sys/bus/pci/devices/*");
	bool found = false;

	for (size_t i = 0; i < devices.gl_pathc; i++) {
		struct pci_gpu gpu;

		if (read_gpu(devices.gl_pathv[i], &gpu) && !strstr(gpu.driver, "vfio") &&
		    (!found || strcmp(gpu.driver, "nvidia") == 0)) {
			*ret = gpu;
			found = true;
		}
	}
	globfree(&devices);
	return found;
}

/* Returns 0 if any node that matches can be opened. Only an open() shows what a control group's device policy forbids.
 */
static int try_node(const char *root, const char *pattern)
{
	glob_t nodes = find_paths(root, pattern);
	int r = -ENOENT;

	for (size_t i = 0; r < 0 && i < nodes.gl_pathc; i++) {
		const int fd = open(nodes.gl_pathv[i], O_RDWR | O_CLOEXEC);

		r = fd < 0 ? -errno : close(fd);
	}
	globfree(&nodes);
	return r;
}

static const char *remedy_for_node(const struct device_node *node, int code)
{
	switch (code) {
	case -ENOENT:
		return node->remedy;
	case -EACCES:
		return "join the group that owns it";
	case -EPERM:
		return "ask for the GPU in the job, the container or the unit's DeviceAllow=";
	default:
		return "see `nvidia-smi` and the kernel's log";
	}
}

static void examine_nodes(const char *root, struct nvidia_fault *fault)
{
	for (const struct device_node *node = device_nodes; node < device_nodes + ARRAY_SIZE(device_nodes); node++) {
		const int r = try_node(root, node->pattern);

		if (r < 0) {
			snprintf(fault->cause, sizeof fault->cause, "cannot open %s: %s", node->name, strerror(-r));
			fault->remedy = remedy_for_node(node, r);
			return;
		}
	}
	fault->remedy =
		"check CUDA_VISIBLE_DEVICES, that libcuda.so.1 is the driver's own, and reboot if the driver was "
		"upgraded";
}

static bool all_are_hidden(void)
{
	const char *visible = getenv("CUDA_VISIBLE_DEVICES");

	return visible && (*visible == '\0' || *visible == '-');
}

bool nvidia_diagnose(const char *root, struct nvidia_fault *ret)
{
	struct pci_gpu gpu = { .driver = "nvidia" };

	*ret = (struct nvidia_fault){ .remedy = "check CUDA_VISIBLE_DEVICES" IN_A_CONTAINER };

	/* A sandbox may hide the PCI bus, and still pass the nodes in. */
	if (all_are_hidden() || (!find_gpu(root, &gpu) && try_node(root, device_nodes[0].pattern) == -ENOENT))
		return false;
	if (*gpu.driver == '\0') {
		snprintf(ret->cause, sizeof ret->cause, "no kernel driver has taken the GPU at %s", gpu.address);
		ret->remedy = "install NVIDIA's driver; if it is installed, see what `sudo modprobe nvidia` says";
	} else if (strcmp(gpu.driver, "nvidia") != 0) {
		snprintf(ret->cause, sizeof ret->cause,
			 "the GPU at %s has the kernel driver %s, which does not run CUDA", gpu.address, gpu.driver);
		ret->remedy = "install NVIDIA's driver in its place, and reboot";
	} else {
		examine_nodes(root, ret);
	}
	return true;
}

void nvidia_log_fallback(const char *reason)
{
	struct nvidia_fault fault;

	if (!nvidia_diagnose("", &fault))
		log_info("not using a GPU: %s", reason);
	else
		log_warning(
			"this machine has an NVIDIA GPU, but moed cannot use it and serves from the CPU: %s%s%s; run "
			"`moectl doctor` for a remedy, or set `device = cpu`",
			fault.cause, *fault.cause ? "; " : "", reason);
}
