/* The two products of a LoRA update. Each sum has one order, whatever the number of rows. */
#pragma once

#include "kernels/cpu/simd/panel.h"

/* A tile of either product has PANEL_VECTORS sums for each row. */
#define LOW_RANK_ROWS (SUM_REGISTERS / PANEL_VECTORS)

/* What is constant in one instance. */
struct low_rank_tile {
	enum dtype dtype;
	int rows;
};

TEMPLATE vec load_factor(enum dtype dtype, const char *data, size_t index)
{
	if (dtype == DTYPE_F32)
		return vec_load(vec, data + index * sizeof(float));
	data += index * sizeof(uint16_t);
	return dtype == DTYPE_BF16 ? (vec)(vec_load_u16(data) << 16) : vec_from_f16(vec_load(hvec, data));
}

/* ---- A times the inputs ---- */

static inline ivec first_lanes(size_t n)
{
	static const int32_t edge[2 * LANES] = { [0 ... LANES - 1] = -1 };

	return vec_load(ivec, edge + LANES - n);
}

static inline float sum_lanes(vec x)
{
	typedef VECTOR_OF(float, 4) quad;
	const union {
		vec whole;
		quad parts[LANES / 4];
	} split = { x };
	quad sum = split.parts[0];

	UNROLL
	for (int i = 1; i < LANES / 4; i++)
		sum += split.parts[i];
	return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

/* `mask` hides the padding after a row's last input, which may hold a NaN. */
TEMPLATE void shrink_step(struct low_rank_tile tile, const char *const *a, float *const *in, size_t k, ivec mask,
			  struct strip *sums)
{
	vec weights[PANEL_VECTORS];

	UNROLL
	for (int j = 0; j < PANEL_VECTORS; j++)
		weights[j] = load_factor(tile.dtype, a[j], k);
	UNROLL
	for (int i = 0; i < tile.rows; i++) {
		const vec x = (vec)(vec_load(ivec, in[i] + k) & mask);

		UNROLL
		for (int j = 0; j < PANEL_VECTORS; j++)
			sums[i].v[j] = vec_accumulate(sums[i].v[j], weights[j], x);
	}
}

/* This takes PANEL_VECTORS rows of A at a time. Where fewer are left, it repeats the last one. */
TEMPLATE void shrink_tile(struct low_rank_tile tile, const struct low_rank_product *product, float *const *in,
			  float *const *out)
{
	const size_t rank = product->update->rank, inputs = product->update->a.length;
	const size_t row_size = factor_size(&product->update->a, 1);

	for (size_t first = 0; first < rank; first += PANEL_VECTORS) {
		struct strip sums[LOW_RANK_ROWS] = { 0 };
		const char *a[PANEL_VECTORS];
		size_t k = 0;

		UNROLL
		for (size_t j = 0; j < PANEL_VECTORS; j++)
			a[j] = product->a + MIN(first + j, rank - 1) * row_size;
		for (; k + LANES <= inputs; k += LANES)
			shrink_step(tile, a, in, k, ~(ivec){ 0 }, sums);
		if (k < inputs)
			shrink_step(tile, a, in, k, first_lanes(inputs - k), sums);
		UNROLL
		for (int i = 0; i < tile.rows; i++) {
			UNROLL
			for (size_t j = 0; j < PANEL_VECTORS; j++)
				out[i][MIN(first + j, rank - 1)] = sum_lanes(sums[i].v[j]);
		}
	}
}

TEMPLATE void shrink_as(enum dtype dtype, const struct low_rank_product *product, float *const *in)
{
	uint32_t i = 0;

	for (; i + LOW_RANK_ROWS <= product->rows; i += LOW_RANK_ROWS)
		shrink_tile((struct low_rank_tile){ dtype, LOW_RANK_ROWS }, product, in + i, product->low_ranks + i);
	for (; i < product->rows; i++)
		shrink_tile((struct low_rank_tile){ dtype, 1 }, product, in + i, product->low_ranks + i);
}

static void multiply_by_a(const struct low_rank_product *product, float *const *in)
{
	if (product->update->a.dtype == DTYPE_BF16)
		shrink_as(DTYPE_BF16, product, in);
	else if (product->update->a.dtype == DTYPE_F16)
		shrink_as(DTYPE_F16, product, in);
	else
		shrink_as(DTYPE_F32, product, in);
}

/* ---- B times that ---- */

/* Adds to the panel whose first output is `first`. */
TEMPLATE void expand_tile(struct low_rank_tile tile, const struct low_rank_product *product, size_t first,
			  float *const *in, float *const *out)
{
	const size_t rank = product->update->rank, outputs = product->update->b.length;
	const float factor = product->factor;
	const char *b = product->b;
	struct strip sums[LOW_RANK_ROWS] = { 0 };

	for (size_t k = 0; k < rank; k++) {
		vec weights[PANEL_VECTORS];

		UNROLL
		for (size_t v = 0; v < PANEL_VECTORS; v++)
			weights[v] = load_factor(tile.dtype, b, first * rank + (k * PANEL_VECTORS + v) * LANES);
		UNROLL
		for (int i = 0; i < tile.rows; i++) {
			const vec x = vec_splat(in[i][k]);

			UNROLL
			for (int v = 0; v < PANEL_VECTORS; v++)
				sums[i].v[v] = vec_accumulate(sums[i].v[v], weights[v], x);
		}
	}
	UNROLL
	for (int i = 0; i < tile.rows; i++) {
		UNROLL
		for (size_t v = 0; v < PANEL_VECTORS; v++)
			if (first + v * LANES < outputs)
				((vec *)(out[i] + first))[v] += sums[i].v[v] * factor;
	}
}

TEMPLATE void expand_as(enum dtype dtype, const struct low_rank_product *product, uint32_t first, uint32_t end,
			float *const *out)
{
	for (; first < end; first += PANEL_WIDTH) {
		uint32_t i = 0;

		for (; i + LOW_RANK_ROWS <= product->rows; i += LOW_RANK_ROWS)
			expand_tile((struct low_rank_tile){ dtype, LOW_RANK_ROWS }, product, first,
				    product->low_ranks + i, out + i);
		for (; i < product->rows; i++)
			expand_tile((struct low_rank_tile){ dtype, 1 }, product, first, product->low_ranks + i,
				    out + i);
	}
}

static void add_product_of_b(const struct low_rank_product *product, uint32_t first, uint32_t end, float *const *out)
{
	if (product->update->b.dtype == DTYPE_BF16)
		expand_as(DTYPE_BF16, product, first, end, out);
	else if (product->update->b.dtype == DTYPE_F16)
		expand_as(DTYPE_F16, product, first, end, out);
	else
		expand_as(DTYPE_F32, product, first, end, out);
}
