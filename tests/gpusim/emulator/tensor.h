/* The product of a 16 x 16 and a 16 x 8 matrix, of which mma is one and wgmma several. */
#pragma once

#include "tests/gpusim/emulator/block.h"

#pragma GCC visibility push(hidden)

namespace gpusim
{

constexpr unsigned MMA_M = 16, MMA_N = 8, MMA_K = 16;

/* In a fragment, four neighbouring lanes share a row of A or a column of B. */
constexpr unsigned QUAD = 4;

/* A word holds the values for an even k and the one after it. */
struct Operands {
	uint32_t a[MMA_K / 2][MMA_M];
	uint32_t b[MMA_K / 2][MMA_N];
};

void product_bf16(float (&product)[MMA_N][MMA_M], const Operands &operands);
void product_f16(float (&product)[MMA_N][MMA_M], const Operands &operands);
/* Its words hold four values each. */
void product_e4m3(float (&product)[MMA_N][MMA_M], const Operands &operands);

/* These two take the running lane's four registers. */
inline void place_a(Operands &operands, const uint32_t *a)
{
	for (size_t r = 0; r < 4; r++)
		operands.a[this_lane() % QUAD + r / 2 * QUAD][this_lane() / QUAD + r % 2 * (MMA_M / 2)] = a[r];
}

/* Unlike the processor, the tensor cores give one NaN whatever their operands' payloads. */
inline void add_product(float *d, const float (&product)[MMA_N][MMA_M])
{
	for (size_t r = 0; r < 4; r++) {
		d[r] += product[2 * (this_lane() % QUAD) + r % 2][this_lane() / QUAD + r / 2 * (MMA_M / 2)];
		d[r] = __builtin_isnan(d[r]) ? __builtin_nanf("0x3fffff") : d[r];
	}
}

} // namespace gpusim

#pragma GCC visibility pop
