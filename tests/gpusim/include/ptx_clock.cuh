/* Takes the place of kernels/cuda/ptx_clock.cuh when kernels are compiled for the emulator. */
#pragma once

#include <ptx.cuh>

#include "common/util.h"

DEVICE uint64_t global_time_ns()
{
	return now_ns();
}
