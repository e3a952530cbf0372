/* The GPU's clock. Kernels include this as <ptx_clock.cuh>. */
#pragma once

#include <ptx.cuh>

/* All multiprocessors share this clock. Before compute capability 9.0 it advances about once a microsecond. */
DEVICE uint64_t global_time_ns()
{
	uint64_t ns;

	asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
	return ns;
}
