/* Whether this machine has an NVIDIA GPU, and what keeps its driver from working. This reads the kernel's files, so it
 * needs neither CUDA nor a driver. */
#pragma once

#include <stdbool.h>

struct nvidia_fault {
	/* The fault in the kernel driver or its device nodes; empty if they work, so that libcuda is the suspect. */
	char cause[160];
	const char *remedy;
};

/* Looks for the reason why this process has failed to use CUDA. Returns false if there is no GPU that it was meant to
 * use: the machine has none, or keeps them for virtual machines, or CUDA_VISIBLE_DEVICES hides them all. `root` is as
 * in machine.h. */
bool nvidia_diagnose(const char *root, struct nvidia_fault *ret);

/* Logs that `device = auto` has settled for the CPU, and why. That is a warning where there is a GPU to be used. */
void nvidia_log_fallback(const char *reason);
