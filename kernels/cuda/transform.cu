/* What is done to a whole row between two GEMMs: a norm, or a quantized matrix's transform of its input. A block takes
 * one row, and shared memory holds a word per warp. */
#include "kernels/cuda/rounding.cuh"

/* As warp_reduce(), once per kernel. */
template <typename T, typename Combine>
DEVICE T block_reduce(T value, Combine combine)
{
	T *of_warp = (T *)shared_memory();

	value = warp_reduce(value, combine);
	if (lane_id() == 0)
		of_warp[warp_id()] = value;
	__syncthreads();
	value = of_warp[0];
	for (uint32_t warp = 1; warp < ROW_THREADS / WARP_LANES; warp++)
		value = combine(value, of_warp[warp]);
	return value;
}

DEVICE uint32_t own_column()
{
	return threadIdx.x * ROW_THREAD_COLUMNS;
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) moe_normalize(const normalize_params p)
{
	await_turn();

	const uint32_t row = blockIdx.x, cols = p.to.cols;
	const float *from = p.from + (uint64_t)row * p.to.pitch;
	const float gate = p.gates ? sigmoid(p.gates[(uint64_t)row * p.gate_pitch]) : 1.0F;
	float squares = 0.0F;

	for (uint32_t column = own_column(); column < cols; column += ROW_BLOCK_COLUMNS) {
		const Vec8 vec = load_vec8(from, DTYPE_F32, column, cols) * gate;

#pragma unroll
		for (float value : vec.value)
			squares = fmaf(value, value, squares);
	}
	squares = block_reduce(squares, [](float a, float b) { return a + b; });

	const float factor = gate / sqrtf(squares / (float)cols + p.epsilon);

	for (uint32_t column = own_column(); column < p.to.pitch; column += ROW_BLOCK_COLUMNS)
		store_both(p.to, p.compute, row, column,
			   load_vec8(from, DTYPE_F32, column, cols) * factor *
				   load_vec8(p.norm, DTYPE_F32, column, cols));
}

/* ---- A matrix's input ----
 *
 * A rounded value is split into a part that BF16 holds exactly and an F32 scale, which the GEMM applies to its sums. So
 * nothing is rounded twice. */

constexpr uint32_t NVFP4_GROUP = 16;

/* One place's input, before it is rounded. */
struct Unrounded {
	const float *row;
	const float *scale;
	uint32_t cols;
	float weight;
};

DEVICE Vec8 load_unrounded(const Unrounded &input, uint32_t column)
{
	const Vec8 vec = load_vec8(input.row, DTYPE_F32, column, input.cols) * input.weight;

	return input.scale ? vec * load_vec8(input.scale, DTYPE_F32, column, input.cols) : vec;
}

DEVICE float row_amax(const Unrounded &input)
{
	uint32_t bits = 0;

	for (uint32_t column = own_column(); column < input.cols; column += ROW_BLOCK_COLUMNS)
		bits = larger(bits, amax_bits(load_unrounded(input, column)));
	return __uint_as_float(block_reduce(bits, [](uint32_t a, uint32_t b) { return larger(a, b); }));
}

DEVICE float nearest_e4m3(float value)
{
	return widen_e4m3(narrow_e4m3(value));
}

DEVICE float nearest_e2m1(float value)
{
	const float magnitude = fminf(fabsf(value), E2M1_MAX);
	const float step = magnitude < 2.0F ? 0.5F : magnitude < 4.0F ? 1.0F : 2.0F;

	return copysignf(rintf(magnitude / step) * step, value);
}

DEVICE void round_to_e4m3(Vec8 &vec, float scale)
{
#pragma unroll
	for (float &value : vec.value)
		value = nearest_e4m3(value / scale);
}

/* A code has two significant bits and its group's scale four, so their product is exact. */
DEVICE void round_to_nvfp4(Vec8 &vec, float outer_scale)
{
	const float inner_scale = nearest_e4m3(group_amax<NVFP4_GROUP>(vec) / E2M1_MAX / outer_scale);
	const float scale = inner_scale * outer_scale;

#pragma unroll
	for (float &value : vec.value)
		value = scale == 0.0F ? 0.0F : nearest_e2m1(value / scale) * inner_scale;
}

DEVICE void store_values(uint16_t *to, enum dtype compute, const uint32_t *columns, uint32_t column, uint32_t cols,
			 const Vec8 &vec)
{
	if (!columns) {
		store_vectors(to, compute, column, vec);
		return;
	}
#pragma unroll
	for (uint32_t i = 0; i < ROW_THREAD_COLUMNS; i++)
		to[column + i < cols ? columns[column + i] : column + i] = narrow(vec.value[i], compute);
}

extern "C" __global__ void __launch_bounds__(ROW_THREADS) moe_transform(const transform_params p)
{
	await_turn();

	const slot s = p.slots ? p.slots[blockIdx.x] : slot{ 0, blockIdx.x, blockIdx.x, 1.0F };

	if (!has_place(s))
		return;

	const device_transform t = p.transforms ? p.transforms[s.expert] : device_transform{};
	const uint32_t *columns = t.columns ? table_array<uint32_t>(p.transforms, t.columns) : nullptr;
	const Unrounded input = { p.from.exact + (uint64_t)(p.by_row ? s.row : s.place) * p.from.pitch,
				  t.scale ? table_array<float>(p.transforms, t.scale) : nullptr, p.from.cols,
				  p.weighted ? s.weight : 1.0F };
	const bool dynamic = t.rounding.kind == ROUNDING_E4M3_DYNAMIC,
		   grouped = dynamic && t.rounding.group < input.cols;
	const bool as_codes = p.as_codes && t.fp8;
	const uint64_t start = (uint64_t)s.place * p.pitch;
	float scale = t.rounding.kind == ROUNDING_NONE ? 1.0F : t.rounding.scale;

	if (dynamic && !grouped)
		scale = dynamic_scale(t.rounding, row_amax(input));
	for (uint32_t first = 0; first < p.pitch; first += ROW_BLOCK_COLUMNS) { /* whole warps, for the shuffles */
		const uint32_t column = first + own_column();
		Vec8 vec = load_unrounded(input, column);

		if (grouped)
			scale = dynamic_scale(t.rounding, group_amax<INPUT_SPAN>(vec));
		if (t.rounding.kind == ROUNDING_NVFP4)
			round_to_nvfp4(vec, scale);
		else if (t.rounding.kind != ROUNDING_NONE)
			round_to_e4m3(vec, scale);
		if (grouped && columns) { /* the order scatters a group, so each value must carry its own scale */
			vec = vec * scale;
			scale = 1.0F;
		}

		const uint2 codes = as_codes ? interleaved_codes(vec) : uint2{};

		if (column >= p.pitch)
			continue;
		if (as_codes)
			*(uint2 *)((uint8_t *)(p.values + start) + column) = codes;
		else
			store_values(p.values + start, p.compute, columns, column, input.cols, vec);
		if (p.scales && column % INPUT_SPAN == 0)
			p.scales[(start + column) / INPUT_SPAN] = scale;
	}
}
