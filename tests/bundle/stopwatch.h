/* Times work on the GPU's own clock, and measures that GPU's ceilings. Any failure ends the program. */
#pragma once

#include "kernels/cuda/gpu.h"

struct stopwatch {
	const struct gpu *gpu;
	CUevent start, end;
	struct memory gate; /* a uint32_t */
	CUmodule module;
	struct memory ballast; /* several times L2 */
};

struct ceilings {
	double copy, read; /* bytes a microsecond; a copy counts both ways */
	double mma, wgmma; /* BF16 operations a microsecond; the second is 0 without wgmma */
};

extern struct error error;
void must(int result);

void stopwatch_open(struct stopwatch *watch, const struct gpu *gpu);
void stopwatch_close(const struct stopwatch *watch);

/* work() queues on the GPU's streams and ends with gpu_drain(). The stream is held until then, so that the time has no
 * gaps for the host's launches, as in a replayed graph. It must have run before, for the driver to load its kernels. */
double stopwatch_us(const struct stopwatch *watch, void (*work)(const void *context), const void *context);

/* Queues reads that leave nothing else in L2. */
void stopwatch_cool(const struct stopwatch *watch);

struct ceilings stopwatch_ceilings(const struct stopwatch *watch, uint32_t rounds, uint32_t runs);
