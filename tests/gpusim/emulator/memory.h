/* Checks every load and store of a kernel, and holds its shared memory. */
#pragma once

#include "tests/gpusim/emulator/order.h"

#pragma GCC visibility push(hidden)

namespace gpusim
{

void memory_begin(AddressSpace &global, size_t shared_bytes);

/* Of a shared-space address, for so many bytes, to which it must be aligned. */
size_t shared_offset(uint32_t shared, size_t bytes);

/* Returns the chunk at a shared-space address, checked as a read. */
const uint8_t *read_shared_chunk(uint32_t shared);

void check_read(const void *address, size_t bytes);

/* Forgets the copies that an earlier block left to this thread. */
void async_reset();

/* These land all of this thread's cp.async copies, or one bulk copy, as of that event. */
void async_finish_all(Event event);
void bulk_move(uint32_t shared, const void *global, uint32_t bytes, Event event);

} // namespace gpusim

#pragma GCC visibility pop
