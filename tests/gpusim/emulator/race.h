/* Finds two accesses to a byte of shared memory that no barrier orders, whichever way the schedule ran them. */
#pragma once

#include "tests/gpusim/emulator/block.h"

#pragma GCC visibility push(hidden)

namespace gpusim
{

enum class Access {
	READ,
	WRITE,
	ATOMIC
};

/* What cp.async and a row of ldmatrix move. */
constexpr size_t CHUNK_BYTES = 16;

void race_reset();

/* Records an access by the running thread, or fails the launch. Offsets count from the start of shared memory. */
void race_check(size_t offset, size_t bytes, Access access);

/* Between these two, any access to the chunk or the word is a race. */
void race_copy_started(size_t offset, size_t bytes);
void race_copy_finished(size_t offset, size_t bytes);

} // namespace gpusim

#pragma GCC visibility pop
