/* Loads and stores of rows, a few columns to a thread. */
#pragma once

#include "kernels/cuda/device.cuh"

/* One thread's share of a row. */
struct Vec8 {
	float value[ROW_THREAD_COLUMNS];
};

/* These two need all eight values, in a row that is aligned to 16 bytes. */
DEVICE Vec8 load_vectors(const void *row, enum dtype dtype, uint32_t column)
{
	if (dtype == DTYPE_F32) {
		const float4 *from = (const float4 *)((const float *)row + column);
		float4 a = from[0], b = from[1];

		return { { a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w } };
	}

	uint4 v = *(const uint4 *)((const uint16_t *)row + column);

	return { { widen(v.x, dtype), widen(v.x >> 16, dtype), widen(v.y, dtype), widen(v.y >> 16, dtype),
		   widen(v.z, dtype), widen(v.z >> 16, dtype), widen(v.w, dtype), widen(v.w >> 16, dtype) } };
}

DEVICE void store_vectors(void *row, enum dtype dtype, uint32_t column, const Vec8 &vec)
{
	const float(&v)[ROW_THREAD_COLUMNS] = vec.value;

	if (dtype == DTYPE_F32) {
		float4 *to = (float4 *)((float *)row + column);

		to[0] = float4{ v[0], v[1], v[2], v[3] };
		to[1] = float4{ v[4], v[5], v[6], v[7] };
	} else {
		*(uint4 *)((uint16_t *)row + column) =
			uint4{ narrow_pair(v[0], v[1], dtype), narrow_pair(v[2], v[3], dtype),
			       narrow_pair(v[4], v[5], dtype), narrow_pair(v[6], v[7], dtype) };
	}
}

DEVICE bool vectors_fit(const void *row, uint32_t column, uint32_t hidden)
{
	return (uintptr_t)row % sizeof(uint4) == 0 && column + ROW_THREAD_COLUMNS <= hidden;
}

/* Columns past the row's end read as zero. */
DEVICE Vec8 load_vec8(const void *row, enum dtype dtype, uint32_t column, uint32_t hidden)
{
	if (vectors_fit(row, column, hidden))
		return load_vectors(row, dtype, column);

	Vec8 vec;
#pragma unroll
	for (uint32_t i = 0; i < ROW_THREAD_COLUMNS; i++)
		vec.value[i] = column + i < hidden ? load_float(row, dtype, column + i) : 0.0F;
	return vec;
}

DEVICE void store_vec8(void *row, enum dtype dtype, uint32_t column, uint32_t hidden, const Vec8 &vec)
{
	if (vectors_fit(row, column, hidden)) {
		store_vectors(row, dtype, column, vec);
		return;
	}
#pragma unroll
	for (uint32_t i = 0; i < ROW_THREAD_COLUMNS; i++)
		if (column + i < hidden)
			store_float(row, dtype, column + i, vec.value[i]);
}

DEVICE Vec8 load_exact(const float *rows, uint32_t pitch, uint32_t row, uint32_t column)
{
	return load_vectors(rows + (uint64_t)row * pitch, DTYPE_F32, column);
}

DEVICE void store_both(const row_buffer &to, enum dtype compute, uint32_t row, uint32_t column, const Vec8 &vec)
{
	const uint64_t start = (uint64_t)row * to.pitch;

	if (to.exact)
		store_vectors(to.exact + start, DTYPE_F32, column, vec);
	if (to.narrow)
		store_vectors(to.narrow + start, compute, column, vec);
}

DEVICE Vec8 operator*(Vec8 vec, float factor)
{
#pragma unroll
	for (float &value : vec.value)
		value *= factor;
	return vec;
}

DEVICE Vec8 operator*(Vec8 vec, const Vec8 &factors)
{
#pragma unroll
	for (uint32_t i = 0; i < ROW_THREAD_COLUMNS; i++)
		vec.value[i] *= factors.value[i];
	return vec;
}
