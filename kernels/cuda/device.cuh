/* What several kernels share: conversions, warp reductions and the batch's bookkeeping. */
#pragma once

#include <ptx.cuh>

#include "kernels/cuda/params.h"

constexpr uint32_t ALL_LANES = 0xffffffff;
constexpr uint32_t L2_LINE_BYTES = 128;

DEVICE uint32_t lane_id()
{
	return threadIdx.x % WARP_LANES;
}

DEVICE uint32_t warp_id()
{
	return threadIdx.x / WARP_LANES;
}

DEVICE uint32_t smaller(uint32_t a, uint32_t b)
{
	return a < b ? a : b;
}

DEVICE uint32_t larger(uint32_t a, uint32_t b)
{
	return a > b ? a : b;
}

DEVICE uint32_t pieces(uint32_t n, uint32_t unit)
{
	return (n + unit - 1) / unit;
}

DEVICE float sigmoid(float x)
{
	return 1.0F / (1.0F + expf(-x));
}

/* Over each run of LANES lanes. All of those get the same bits, provided that `combine` is commutative. */
template <int LANES = WARP_LANES, typename T, typename Combine>
DEVICE T warp_reduce(T value, Combine combine)
{
#pragma unroll
	for (int distance = LANES / 2; distance > 0; distance /= 2)
		value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
	return value;
}

template <int LANES = WARP_LANES>
DEVICE float warp_sum(float value)
{
	return warp_reduce<LANES>(value, [](float a, float b) { return a + b; });
}

/* For all threads that synchronize() joins, of which `leads` marks one. Says whether `expected` such groups have now
 * counted themselves, in which case this one sees all that they wrote. `word` is in shared memory, and stays in use
 * until the next barrier. */
template <typename Synchronize>
DEVICE bool arrives_last(uint32_t *counter, uint32_t expected, bool leads, uint32_t *word, Synchronize synchronize)
{
	synchronize();
	if (leads)
		*word = count_arrival(counter);
	synchronize();
	return *word + 1 == expected;
}

/* From and to BF16 or F16. */
DEVICE float widen(uint16_t bits, enum dtype dtype)
{
	return dtype == DTYPE_BF16 ? __uint_as_float((uint32_t)bits << 16) : __half2float(__ushort_as_half(bits));
}

DEVICE uint16_t narrow(float value, enum dtype dtype)
{
	return dtype == DTYPE_BF16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
				   : __half_as_ushort(__float2half_rn(value));
}

DEVICE uint32_t narrow_pair(float low, float high, enum dtype dtype)
{
	return dtype == DTYPE_BF16 ? bf16_pair(low, high) : f16_pair(low, high);
}

DEVICE uint4 bits_of(float x, float y, float z, float w)
{
	return { __float_as_uint(x), __float_as_uint(y), __float_as_uint(z), __float_as_uint(w) };
}

DEVICE float widen_e4m3(uint8_t code)
{
	return __half2float(__half(__nv_cvt_fp8_to_halfraw(code, __NV_E4M3)));
}

DEVICE uint8_t narrow_e4m3(float value)
{
	return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
}

DEVICE uint8_t *view_row(const view &tensor, uint32_t row)
{
	return (uint8_t *)(tensor.address + row * tensor.stride);
}

DEVICE float load_float(const void *row, enum dtype dtype, uint32_t column)
{
	return dtype == DTYPE_F32 ? ((const float *)row)[column] : widen(((const uint16_t *)row)[column], dtype);
}

DEVICE void store_float(void *row, enum dtype dtype, uint32_t column, float value)
{
	if (dtype == DTYPE_F32)
		((float *)row)[column] = value;
	else
		((uint16_t *)row)[column] = narrow(value, dtype);
}

/* Volatile, so that the id is read once: its owner may be rewriting it. */
DEVICE int64_t load_id(const void *row, enum dtype dtype, uint32_t k)
{
	return dtype == DTYPE_I32 ? ((const volatile int32_t *)row)[k] : ((const volatile int64_t *)row)[k];
}

/* Finds an array that an entry of the table names. */
template <typename T>
DEVICE const T *table_array(const void *table, table_offset array)
{
	return (const T *)((const uint8_t *)table + array);
}

/* The last index below n whose start is at most `value`. Starts ascend from 0. */
template <typename Start>
DEVICE uint32_t find_range(uint32_t n, uint32_t value, Start start)
{
	uint32_t low = 0, high = n;

	while (high - low > 1) {
		uint32_t middle = (low + high) / 2;

		if (start(middle) <= value)
			low = middle;
		else
			high = middle;
	}
	return low;
}

DEVICE const device_segment *segments_of(const device_batch &batch)
{
	return batch.uploaded ? batch.uploaded : batch.segments;
}

DEVICE const device_segment &segment_of(const device_batch &batch, uint32_t row)
{
	const device_segment *segments = segments_of(batch);

	return segments[find_range(batch.n_segments, row, [=](uint32_t i) { return segments[i].first_row; })];
}

DEVICE uint32_t first_slot_of(const device_segment &segment, uint32_t row)
{
	return segment.first_slot + (row - segment.first_row) * segment.top_k;
}

/* Says whether the slot goes through the GEMMs. */
DEVICE bool has_place(const slot &s)
{
	return s.expert >= 0;
}

/* Records a row's k-th choice. The order in which slots take their places varies from run to run, which is harmless:
 * a GEMM gives a token the same bits wherever it stands. */
DEVICE void fill_slot(const device_batch &batch, const device_segment &segment, uint32_t row, uint32_t k, int32_t id,
		      float weight)
{
	uint32_t index = first_slot_of(segment, row) + k;
	slot filled = { EXPERT_NONE, row, 0, weight };

	if (segment.runs_experts && (uint32_t)id < batch.experts - batch.identity_experts) {
		filled.expert = id;
		filled.place = atomicAdd(&batch.counts[id], 1U);
	} else if (segment.runs_experts && (uint32_t)id < batch.experts) {
		filled.expert = SLOT_IDENTITY;
	}
	batch.slots[index] = filled;
	batch.used_ids[index] = id;
}
