/* How wgmma is told of a matrix in shared memory. */
#pragma once

#include <stdint.h>

/* For rows of 64 16-bit values in the 128-byte swizzle, as pack.h draws them, from a multiple of 1024. `address` is
 * that plus 2 for each column to skip. The fields count 16 bytes: the start, an unused 1, and the distance between runs
 * of eight rows. The top bits name the swizzle. */
#define SWIZZLED_DESCRIPTOR(address)                                                                                   \
	((uint64_t)((address) >> 4 & 0x3fff) | UINT64_C(1) << 16 | (uint64_t)(1024 >> 4) << 32 | UINT64_C(1) << 62)
