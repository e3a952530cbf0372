/* A producer and a consumer warpgroup, with faults that can be switched on. It is never built for a GPU. */
#pragma once

#include <cstdint>

enum class Flaw {
	NONE,
	NO_BARRIER_AFTER_INIT,
	NO_FENCE_AFTER_INIT,
	NO_PROXY_FENCE,
	PROXY_FENCE_TOO_EARLY,
	READ_AFTER_PROXY_FENCE,
	NO_FULL_WAIT,
	NO_EMPTY_WAIT,
	WRONG_PARITY,
	ARRIVAL_BEFORE_COPIES,
	TOO_FEW_BYTES_EXPECTED,
	TOO_MANY_BYTES_EXPECTED,
	RELEASE_BEFORE_WGMMA_WAIT,
	ONE_WARP_RELEASES,
	NO_WGMMA_FENCE,
	NO_WGMMA_COMMIT,
	SUMS_WRITTEN_IN_FLIGHT,
	OPERAND_WRITTEN_IN_FLIGHT,
	SUMS_READ_IN_FLIGHT,
	MATRIX_NOT_ALIGNED,
	BULK_PAST_END,
	NO_NAMED_BARRIER,
	BARRIER_OVERWRITTEN,
};

constexpr unsigned PIPELINE_THREADS = 256, PIPELINE_STAGES = 2, PIPELINE_STEPS = 6, PIPELINE_TOKENS = 16;
constexpr unsigned A_BYTES = 64 * 128, B_BYTES = PIPELINE_TOKENS * 128, PIPELINE_SHARED_BYTES = 24 << 10;

/* Each step multiplies 64 columns of an A and a B, which come as they are to lie in shared memory. Each consumer thread
 * gives the first sum of its twin in the neighbouring warp. */
struct PipelineArgs {
	const uint8_t *a, *b;
	float *sums; /* [128] */
	Flaw flaw;
};
