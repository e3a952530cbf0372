/* Runs a CUDA kernel that was compiled for the CPU: one fiber per thread, and one block at a time unless they wait for
 * each other. */
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <vector_types.h>

#include "tests/gpusim/emulator/address_space.h"

namespace gpusim
{

constexpr unsigned WARP_SIZE = 32;
constexpr unsigned MAX_THREADS = 1024;
constexpr unsigned MAX_GRID_X = 0x7fffffff, MAX_GRID_YZ = 65535;
constexpr size_t MAX_PARAMETER_BYTES = 4096;
constexpr size_t MAX_SHARED_BYTES = 227 << 10; /* of compute capability 9.0. The driver may offer less */
/* Fills memory that nothing has written yet: NaN in every floating-point type, -1 as an integer. */
constexpr uint8_t POISON = 0xff;

/* Constructing one, which wrap_kernels.py does for every __global__ function, makes it known to find_kernel(). */
struct Kernel {
	Kernel(const char *name, void (*run)(const void *), size_t parameter_size, unsigned max_threads) noexcept;

	const char *name;
	void (*run)(const void *parameter);
	size_t parameter_size;
	unsigned max_threads;
	const Kernel *next;
};

const Kernel *find_kernel(const char *name);

/* Which warp runs next. In all but SHUFFLED, a warp runs ahead of the rest until it reaches a barrier. */
enum class Schedule {
	FIRST_AHEAD,
	LAST_AHEAD,
	ANY_AHEAD,
	SHUFFLED,
	MIXED /* another of these for each block */
};

struct Launch {
	const Kernel *kernel;
	const void *parameter;
	dim3 grid;
	unsigned threads;
	size_t shared_bytes;
	uint64_t seed;
	Schedule schedule = Schedule::MIXED;
	bool chained = false; /* to the kernel before it, for which each thread must then wait */
};

enum class Fault {
	NONE,
	OUT_OF_BOUNDS,
	MISALIGNED,
	RACE,
	DIVERGENCE,
	DEADLOCK,
	UNSUPPORTED
};

struct Outcome {
	Fault fault = Fault::NONE;
	std::string report;
	bool refilled = false; /* a bulk copy used an mbarrier after its first phase, so a pipeline wrapped around */
};

bool within_limits(const Launch &launch);

/* Stops at the first fault. The emulator's state is global, so only one thread may be in here. */
Outcome run(const Launch &launch, AddressSpace &memory);

} // namespace gpusim
