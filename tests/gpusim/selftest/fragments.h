/* Kernels that run one instruction a block on registers taken from memory. They know nothing of layouts. */
#pragma once

#include <cstdint>

struct MmaLane {
	uint32_t a[4], b[2];
	float d[4];
};

struct MmaArgs {
	MmaLane *lanes;
	bool f16;
};

constexpr unsigned LDMATRIX_SHARED_BYTES = 32 * 16;

struct alignas(16) LdmatrixLane {
	uint16_t row[8]; /* what the lane's address points to */
	uint32_t loaded[4];
};

struct LdmatrixArgs {
	LdmatrixLane *lanes;
};

constexpr unsigned WGMMA_N = 32, WGMMA_SHARED_BYTES = (64 + WGMMA_N) * 128;

struct WgmmaLane {
	uint32_t a[4];
	float d[WGMMA_N / 8][4];
};

struct WgmmaArgs {
	WgmmaLane *lanes;
	const void *shared;
	uint64_t a, b; /* descriptors; without the first, A comes from the lanes */
	bool f16, e4m3;
};
