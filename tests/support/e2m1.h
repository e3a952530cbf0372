/* E2M1, as common/dtype.h describes it, one value at a time. The kernels decode it in their own ways. */
#pragma once

#include <math.h>
#include <stdint.h>

static inline float e2m1_to_f32(uint8_t code)
{
	static const float magnitudes[] = { 0, 0.5f, 1, 1.5f, 2, 3, 4, 6 };

	return code & 8 ? -magnitudes[code & 7] : magnitudes[code & 7];
}

static inline uint8_t f32_to_e2m1(float value)
{
	float m = fabsf(value);

	/* One step for each midpoint passed. A tie goes to the even code. */
	return (uint8_t)((value < 0 ? 8 : 0) + (m > 0.25f) + (m >= 0.75f) + (m > 1.25f) + (m >= 1.75f) + (m > 2.5f) +
			 (m >= 3.5f) + (m > 5));
}
