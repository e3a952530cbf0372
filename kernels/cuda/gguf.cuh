/* The groups of LAYOUT_GGUF; pack.h draws what is read here.
 *
 * A group adds up to two terms to a sum: its scale times the product of its codes and the tokens, and its offset times
 * the product of ones and the tokens. The tensor cores give both products, and the factors are exact in F32.
 */
#pragma once

#include "kernels/cuda/groups.cuh"

/* A coding is the number of bits that an integer has above its low four, or one of these. */
constexpr int NON_LINEAR = -1, ANY_CODING = -2;

/* With ANY_CODING the format is tested at run time: a group is a step, and has an offset, if only one of 0. */
template <int CODING, uint32_t STEPS, uint32_t TERMS>
struct Gguf : GroupShape<STEPS, TERMS, PROMOTED_EVERY_GROUP, false> {
};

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
					offsets_for<LAYOUT_UINT4>(zero * BOTH_HALVES));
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

template <int CODING>
DEVICE void decode_step(uint32_t (&fragment)[4], const gguf_format &format, const uint32_t *words, uint32_t step)
{
	if constexpr (CODING == NON_LINEAR)
		decode_levels(fragment, words, step);
	else if constexpr (CODING != ANY_CODING)
		decode_integers<CODING>(fragment, words, step, format.zero);
	else if (format.non_linear)
		decode_step<NON_LINEAR>(fragment, format, words, step);
	else if (format.high_bits == 0)
		decode_step<0>(fragment, format, words, step);
	else if (format.high_bits == 1)
		decode_step<1>(fragment, format, words, step);
	else
		decode_step<2>(fragment, format, words, step);
}

/* ---- Groups ---- */

/* Returns the scales or the offsets of a pair of rows, whose multipliers are `skipped` pairs into the tile's. */
DEVICE float2 load_factors(const gguf_format &format, const uint8_t *record, const uint8_t *multipliers,
			   uint32_t skipped, uint32_t pair)
{
	const float2 shared = load_scale_pair<SCALE_F16>(record, pair);
	const uint32_t both = format.has_multipliers ? ((const uint16_t *)multipliers)[skipped + pair] : 0x0101;

	return { shared.x * (float)(int8_t)both, shared.y * (float)(int8_t)(both >> 8) };
}

template <typename S, int CODING, uint32_t STEPS, uint32_t TERMS>
DEVICE void load_group(Group<S, Gguf<CODING, STEPS, TERMS>> &to, const device_matrix &matrix, StagedTile tile,
		       uint32_t number)
{
	constexpr uint32_t PAIRS = PACK_TILE / 2;
	const gguf_format &format = matrix.gguf;
	const uint32_t step = number * STEPS, terms = CODING == ANY_CODING ? format.terms : TERMS;
	const uint32_t skipped =
		(CODING == ANY_CODING && format.group > FRAGMENT ? number / 2 : number) * terms * PAIRS;
	const uint8_t *codes = codes_of<S>(tile, matrix), *multipliers = codes + PACK_TILE_BYTES(4 + format.high_bits);
	const uint8_t *record = record_of<S>(tile, step, matrix.format.span_shift, sizeof(uint16_t[PACK_TILE]) * terms);

#pragma unroll
	for (uint32_t i = 0; i < S::BANDS; i++) {
		const uint32_t *words = (const uint32_t *)codes + (first_band<S>() + i) * WARP_LANES + lane_id();

#pragma unroll
		for (uint32_t term = 0; term < TERMS; term++)
			to.factors[term][i] = term < terms ? load_factors(format, record, multipliers, skipped,
									  term * PAIRS + first_pair<S>() + 8 * i)
							   : float2{};
#pragma unroll
		for (uint32_t j = 0; j < STEPS; j++)
			decode_step<CODING>(to.fragments[j][i], format, words, step + j);
	}
}
