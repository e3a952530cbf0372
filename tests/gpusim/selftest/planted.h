/* Kernels with faults that can be switched on, to test the emulator itself. They are never built for a GPU. */
#pragma once

#include <cstdint>

enum class Plant {
	NOTHING,
	NO_LOOP_BARRIER,
	NO_BARRIER_BEFORE_REUSE,
	NO_EPILOGUE_BARRIER,
	DIVERGENT_BARRIER,
	NO_COPY_WAIT,
	WAIT_OFF_BY_ONE,
	NO_COMMIT,
	UNUSED_READ_PAST_END,
	WRITE_PAST_END,
	MISALIGNED_COPY,
	MISALIGNED_VECTOR,
	MISALIGNED_LDMATRIX,
	SWAPPED_FRAGMENTS,
	SHARED_TOO_SHORT,
	UNWRITTEN_SHARED,

	NO_BARRIER_AFTER_CLEARING,
	NO_BARRIER_AFTER_ATOMICS,
	PLAIN_SHARED_INCREMENT,
	NO_SYNCWARP,
	NEIGHBOURING_HALVES,
	LANE_LEAVES_EARLY,
	DIVERGENT_SHUFFLE,
	PARTIAL_MASK,
	CLEARING_PAST_END,
	BLOCK_ORDER_ASSUMED,
};

constexpr int TILE = 64, STAGES = 3, GEMM_THREADS = 128;
constexpr int TILE_BYTES = TILE * TILE * 2, GEMM_SHARED_BYTES = STAGES * 2 * TILE_BYTES;

/* c[m][n] = a[m][k] * b[n][k], with BF16 inputs; n and k are multiples of TILE. */
struct GemmArgs {
	const uint16_t *a, *b;
	float *c;
	int m, n, k;
	Plant plant;
};

constexpr int BINS = 32, COUNT_THREADS = 96;
constexpr int COUNT_SHARED_BYTES = BINS * sizeof(int) + COUNT_THREADS * sizeof(uint16_t);

/* Counts the keys, which are below BINS, and adds them up. */
struct CountArgs {
	const uint16_t *keys;
	int *counts, *sum;
	Plant plant;
};

/* What each of the warp built-ins gives a lane. */
struct LaneResults {
	int indexed, up, down, butterfly, narrow_up, narrow_indexed;
	uint32_t ballot, match;
	double wide;
	int ticket;
};

struct LaneArgs {
	LaneResults *results;
	int *tickets;
};

/* Large enough to be passed on the stack. */
struct Terms {
	int64_t values[6];
};

struct TermsArgs {
	const Terms *terms;
	int64_t *sum;
};
