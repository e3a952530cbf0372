/* Loads and stores of rows, a few columns to a thread. */
#pragma once

#include "kernels/cuda/device.cuh"

/* One thread's share of a row. */
struct Vec8 {
	float value[ROW_THREAD_COLUMNS];
};

struct Position {
	uint32_t row, column;
};

/* Each run of ROW_THREADS threads takes a block of a row's columns. `first` is the number of this block's first. */
DEVICE Position thread_position(uint32_t first, uint32_t blocks_per_row)
{
	const uint32_t block = first + threadIdx.x / ROW_THREADS;

	return { block / blocks_per_row,
		 block % blocks_per_row * ROW_BLOCK_COLUMNS + threadIdx.x % ROW_THREADS * ROW_THREAD_COLUMNS };
}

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
		store_global((float *)row + column, bits_of(v[0], v[1], v[2], v[3]));
		store_global((float *)row + column + 4, bits_of(v[4], v[5], v[6], v[7]));
	} else {
		store_global((uint16_t *)row + column,
			     uint4{ narrow_pair(v[0], v[1], dtype), narrow_pair(v[2], v[3], dtype),
				    narrow_pair(v[4], v[5], dtype), narrow_pair(v[6], v[7], dtype) });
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

/* A row of x may also be FP8. */
DEVICE Vec8 load_x(const view &x, uint32_t row, uint32_t column, uint32_t cols)
{
	const uint8_t *from = view_row(x, row);
	Vec8 vec;

	if (x.dtype != DTYPE_F8_E4M3)
		return load_vec8(from, x.dtype, column, cols);
#pragma unroll
	for (uint32_t i = 0; i < ROW_THREAD_COLUMNS; i++)
		vec.value[i] = column + i < cols ? widen_e4m3(from[column + i]) * x.scale : 0.0F;
	return vec;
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
