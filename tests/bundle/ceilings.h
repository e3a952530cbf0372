/* Kernels that do one thing as fast as a GPU can: read memory, or keep its tensor cores busy. */
#pragma once

#include <stdint.h>

enum {
	CEILING_THREADS = 256,
	CEILING_LOADS = 8,	    /* of 16 bytes, by each thread of ceiling_read */
	CEILING_MMA_SUMS = 8,	    /* m16n8k16 in a round, for each warp */
	CEILING_WGMMA_TOKENS = 192, /* four of m64nNk16 in a round, for each warpgroup */
	CEILING_SHARED_BYTES = (64 + CEILING_WGMMA_TOKENS) * 128,
};

struct ceiling_args {
	uint64_t data; /* a device address. The others only write a word there, if their sums come out as 1 */
	uint32_t rounds;
};
