/* The steps that both GEMMs take for LAYOUT_GGUF; pack.h draws what is read here.
 *
 * A group adds up to two terms to a sum: its scale times the product of its codes and the tokens, and its offset times
 * the product of ones and the tokens. The tensor cores give both products, and the factors are exact in F32.
 *
 * One kernel serves all of these formats. It has a main loop for each shape of group, in which it branches on the
 * coding. That loop takes one group at a time. If it is unrolled, ptxas overlaps the groups until it runs out of
 * registers.
 */
#pragma once

#include "kernels/cuda/gemm_steps.cuh"

template <uint32_t STEPS_, uint32_t TERMS_>
struct GroupShape {
	static constexpr uint32_t STEPS = STEPS_, TERMS = TERMS_, PER_TILE = K_STEPS / STEPS;
};

/* A warp's share of a group. The factors are the scales and then the offsets of a lane's upper and lower row. */
template <typename S, typename G>
struct Group {
	uint32_t fragments[S::BANDS][G::STEPS][4];
	float2 factors[S::BANDS][G::TERMS];
};

/* Calls visit() with the format's GroupShape. */
template <typename Visit>
DEVICE void with_group_shape(const gguf_format &format, Visit visit)
{
	if (format.group == FRAGMENT)
		format.terms == 1 ? visit(GroupShape<1, 1>{}) : visit(GroupShape<1, 2>{});
	else
		format.terms == 1 ? visit(GroupShape<2, 1>{}) : visit(GroupShape<2, 2>{});
}

/* ---- Codes. `words` points at a lane's word in the first plane. ---- */

constexpr uint32_t PLANE_WORDS = PACK_PLANE_BYTES / sizeof(uint32_t);

template <uint32_t HIGH_BITS>
DEVICE void decode_integers(uint32_t (&fragment)[4], const uint32_t *words, uint32_t step, uint32_t zero)
{
	constexpr uint32_t HIGH_MASK = ((1 << HIGH_BITS) - 1) * BOTH_HALVES << 4;
	const uint32_t low = words[step * PLANE_WORDS], first = step * 4 * HIGH_BITS;
	const uint32_t high = HIGH_BITS ? words[(K_STEPS + first / 16) * PLANE_WORDS] >> first % 16 << 4 : 0;

#pragma unroll
	for (uint32_t r = 0; r < 4; r++)
		fragment[r] = add_pairs(uint4_pair(low, r) | (high >> r * HIGH_BITS & HIGH_MASK),
					offset_for<LAYOUT_UINT4>(zero));
}

/* Returns four of NL4's levels from `first` on, each as a byte that is 128 more. */
DEVICE constexpr uint32_t level_bytes(uint32_t first)
{
	constexpr int32_t LEVELS[] = { NL4_VALUES };
	uint32_t bytes = 0;

	for (uint32_t i = 0; i < 4; i++)
		bytes |= (uint32_t)(LEVELS[first + i] + 128) << 8 * i;
	return bytes;
}

/* Turns the four low nibbles into such bytes. Three bits of a code choose among eight levels, and the fourth chooses
 * which eight. */
DEVICE uint32_t look_up_levels(uint32_t codes)
{
	constexpr uint32_t TABLE[] = { level_bytes(0), level_bytes(4), level_bytes(8), level_bytes(12) };
	const uint32_t within = codes & 0x7777, choice = 0x3210 | (codes >> 1 & 0x4444);

	return __byte_perm(__byte_perm(TABLE[0], TABLE[1], within), __byte_perm(TABLE[2], TABLE[3], within), choice);
}

DEVICE void decode_levels(uint32_t (&fragment)[4], const uint32_t *words, uint32_t step)
{
	const uint32_t codes = words[step * PLANE_WORDS];
	const uint32_t even = look_up_levels(codes), odd = look_up_levels(codes >> 16);

#pragma unroll
	for (uint32_t r = 0; r < 4; r++)
		fragment[r] = uint8_pair(__byte_perm(even, odd, r < 2 ? 0x5410 : 0x7632), r % 2);
}

template <typename S, typename G>
DEVICE void decode_codes(Group<S, G> &to, const gguf_format &format, const uint8_t *tile, uint32_t number)
{
	const uint32_t *own =
		(const uint32_t *)tile + warp_first_row<S>() % PACK_TILE / FRAGMENT * WARP_LANES + lane_id();
	auto each_fragment = [&](auto decode, auto... more) {
#pragma unroll
		for (uint32_t i = 0; i < S::BANDS; i++)
#pragma unroll
			for (uint32_t step = 0; step < G::STEPS; step++)
				decode(to.fragments[i][step], own + i * WARP_LANES, number * G::STEPS + step, more...);
	};

	if (format.high_bits == 1)
		each_fragment(decode_integers<1>, format.zero);
	else if (G::TERMS == 1 && format.high_bits == 2)
		each_fragment(decode_integers<2>, format.zero);
	else if (G::TERMS == 1 && format.non_linear)
		each_fragment(decode_levels);
	else
		each_fragment(decode_integers<0>, format.zero);
}

/* ---- Scales and offsets ---- */

template <typename S, typename G>
DEVICE void load_group_factors(Group<S, G> &to, const gguf_format &format, const uint8_t *tile, const uint8_t *records,
			       uint32_t number)
{
	constexpr uint32_t PAIRS = PACK_TILE / 2;
	const uint16_t *multipliers = (const uint16_t *)(tile + PACK_TILE_BYTES(4 + format.high_bits));
	const uint32_t skipped = number * G::TERMS * PAIRS, own = warp_first_row<S>() % PACK_TILE / 2 + quad_id();

#pragma unroll
	for (uint32_t i = 0; i < S::BANDS; i++)
#pragma unroll
		for (uint32_t term = 0; term < G::TERMS; term++) {
			const uint32_t pair = term * PAIRS + own + 8 * i;
			const float2 shared =
				load_scale_pair<SCALE_F16>(records, format.has_multipliers ? pair : skipped + pair);
			const uint32_t both = format.has_multipliers ? multipliers[skipped + pair] : 0x0101;

			to.factors[i][term] = { shared.x * (float)(int8_t)both, shared.y * (float)(int8_t)(both >> 8) };
		}
}

/* ---- Groups ---- */

/* `number` counts groups along the tile. */
template <typename S, typename G>
DEVICE Group<S, G> load_group(const gguf_format &format, const uint8_t *stage, uint32_t number)
{
	const uint32_t row_tile = warp_first_row<S>() / PACK_TILE;
	const uint8_t *tile = stage + row_tile * S::TILE_BYTES;
	Group<S, G> group;

	load_group_factors(group, format, tile, stage + S::SCALES_OFFSET + row_tile * PACK_MAX_SCALE_BYTES, number);
	decode_codes(group, format, tile, number);
	return group;
}

/* Adds a term to the sums of one tensor-core result. */
DEVICE void add_term(float (&sums)[4], const float (&product)[4], float2 factors)
{
#pragma unroll
	for (uint32_t r = 0; r < 4; r++)
		sums[r] = fmaf(product[r], r / 2 ? factors.y : factors.x, sums[r]);
}
