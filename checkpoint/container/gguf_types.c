#include "checkpoint/container/gguf_types.h"

#include <strings.h>

#include "common/util.h"

#define MIN_GROUP 16

/* ---- Codes ---- */

/* Each of n bytes holds several fields, which belong to columns that are n apart, the lowest field first. Both helpers
 * are inlined, so that the vectoriser sees constant bounds. */
static inline __attribute__((always_inline)) void take_fields(uint8_t *restrict codes, const uint8_t *restrict bytes,
							      size_t n, unsigned bits)
{
#pragma GCC unroll 8
	for (unsigned field = 0; field < 8 / bits; field++)
		for (size_t i = 0; i < n; i++)
			codes[field * n + i] = bytes[i] >> field * bits & ((1 << bits) - 1);
}

/* Puts such fields above the `low_bits` that the codes have already. */
static inline __attribute__((always_inline)) void add_fields(uint8_t *restrict codes, const uint8_t *restrict bytes,
							     size_t n, unsigned bits, unsigned low_bits)
{
#pragma GCC unroll 8
	for (unsigned field = 0; field < 8 / bits; field++)
		for (size_t i = 0; i < n; i++)
			codes[field * n + i] |= (bytes[i] >> field * bits & ((1 << bits) - 1)) << low_bits;
}

/* Four bytes hold the fifth bits of 32 consecutive codes, and the low four bits follow them. */
static void take_five_bits(uint8_t *restrict codes, const uint8_t *restrict bytes)
{
	static const uint8_t masks[16] = { 1, 2, 4, 8, 16, 32, 64, 128, 1, 2, 4, 8, 16, 32, 64, 128 };
	uint8_t spread[32];

	take_fields(codes, bytes + 4, 16, 4);
	for (size_t i = 0; i < 4; i++)
		memset(spread + 8 * i, bytes[i], 8);
	for (size_t half = 0; half < 32; half += 16)
		for (size_t i = 0; i < 16; i++)
			codes[half + i] |= spread[half + i] & masks[i] ? 16 : 0;
}

/* Each comment lists the parts of a block, with their sizes in bytes. */

/* The parts are the scale (1) and the codes (16). */
static void mxfp4_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	take_fields(codes, block + 1, 16, 4);
}

/* The parts are the scale (2) and the codes (16). IQ4_NL has the same. */
static void q4_0_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	take_fields(codes, block + 2, 16, 4);
}

/* The parts are the scale (2), the offset (2) and the codes (16). */
static void q4_1_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	take_fields(codes, block + 4, 16, 4);
}

/* The parts are the scale (2) and the codes (20). */
static void q5_0_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	take_five_bits(codes, block + 2);
}

/* The parts are the scale (2), the offset (2) and the codes (20). */
static void q5_1_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	take_five_bits(codes, block + 4);
}

/* The parts are the scale (2) and the codes (32), which are in two's complement. */
static void q8_0_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	for (size_t i = 0; i < 32; i++)
		codes[i] = block[2 + i] ^ 0x80;
}

/* The parts are the multipliers (16), the codes (64), the scale (2) and the negated offset (2). */
static void q2_k_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	for (size_t i = 0; i < 2; i++)
		take_fields(codes + 128 * i, block + 16 + 32 * i, 32, 2);
}

/* The parts are the high bits (32), the low bits (64), the multipliers (12) and the scale (2). */
static void q3_k_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	for (size_t i = 0; i < 2; i++)
		take_fields(codes + 128 * i, block + 32 + 32 * i, 32, 2);
	add_fields(codes, block, 32, 1, 2);
}

/* The parts are the scale (2), the negated offset (2), the multipliers (12) and the codes (128). */
static void q4_k_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	for (size_t i = 0; i < 4; i++)
		take_fields(codes + 64 * i, block + 16 + 32 * i, 32, 4);
}

/* The parts are those of Q4_K, with the high bits (32) before the low ones. */
static void q5_k_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	q4_k_codes(codes, block + 32);
	add_fields(codes, block + 16, 32, 1, 4);
}

/* The parts are the low bits (128), the high bits (64), the multipliers (16) and the scale (2). */
static void q6_k_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	for (size_t i = 0; i < 2; i++) {
		take_fields(codes + 128 * i, block + 64 * i, 64, 4);
		add_fields(codes + 128 * i, block + 128 + 32 * i, 32, 2, 4);
	}
}

/* The parts are the scale (2), the multipliers' high bits (2) and low bits (4), and the codes (128). */
static void iq4_xs_codes(uint8_t *restrict codes, const uint8_t *restrict block)
{
	for (size_t i = 0; i < 8; i++)
		take_fields(codes + 32 * i, block + 8 + 16 * i, 16, 4);
}

/* ---- Multipliers ---- */

static void q2_k_multipliers(struct weight_group *restrict groups, const uint8_t *restrict block)
{
	for (size_t i = 0; i < 16; i++) {
		groups[i].scale_multiplier = (int8_t)(block[i] & 15);
		groups[i].offset_multiplier = (int8_t)(block[i] >> 4);
	}
}

static void q3_k_multipliers(struct weight_group *restrict groups, const uint8_t *restrict block)
{
	uint8_t biased[16];

	take_fields(biased, block + 96, 8, 4);
	add_fields(biased, block + 104, 4, 2, 4);
	for (size_t i = 0; i < 16; i++)
		groups[i].scale_multiplier = (int8_t)(biased[i] - 32);
}

/* Each has six bits. Those of the last four groups keep their top two in the bytes of the first four. */
static void q4_k_multipliers(struct weight_group *restrict groups, const uint8_t *restrict block)
{
	const uint8_t *scales = block + 4, *offsets = block + 8, *rest = block + 12;

	for (size_t i = 0; i < 4; i++) {
		groups[i].scale_multiplier = (int8_t)(scales[i] & 63);
		groups[i].offset_multiplier = (int8_t)(offsets[i] & 63);
		groups[4 + i].scale_multiplier = (int8_t)(scales[i] >> 6 << 4 | (rest[i] & 15));
		groups[4 + i].offset_multiplier = (int8_t)(offsets[i] >> 6 << 4 | rest[i] >> 4);
	}
}

static void q6_k_multipliers(struct weight_group *restrict groups, const uint8_t *restrict block)
{
	for (size_t i = 0; i < 16; i++)
		groups[i].scale_multiplier = (int8_t)block[192 + i];
}

static void iq4_xs_multipliers(struct weight_group *restrict groups, const uint8_t *restrict block)
{
	for (size_t i = 0; i < 8; i++) {
		const int high = block[2 + i / 4] >> i % 4 * 2 & 3, low = block[4 + i / 2] >> i % 2 * 4 & 15;

		groups[i].scale_multiplier = (int8_t)((high << 4 | low) - 32);
	}
}

/* ---- The types ---- */

#define CODED(coding, group, ...) .quantization = { coding, SCALE_F16, group, .outer_scale = 1, __VA_ARGS__ }
#define OFFSETS .has_offsets = true
#define MULTIPLIERS .has_multipliers = true

/* The index is the number that files use. A type that is not served is listed for its name and its size. */
static const struct gguf_type types[] = {
	[0] = { "F32", 1, 4, DTYPE_F32 },
	[1] = { "F16", 1, 2, DTYPE_F16 },
	[2] = { "Q4_0", 32, 18, CODED(CODING_UINT4, 32), 0, q4_0_codes },
	[3] = { "Q4_1", 32, 20, CODED(CODING_UINT4, 32, OFFSETS), 0, q4_1_codes },
	[6] = { "Q5_0", 32, 22, CODED(CODING_UINT5, 32), 0, q5_0_codes },
	[7] = { "Q5_1", 32, 24, CODED(CODING_UINT5, 32, OFFSETS), 0, q5_1_codes },
	[8] = { "Q8_0", 32, 34, CODED(CODING_UINT8, 32), 0, q8_0_codes },
	[9] = { "Q8_1", 32, 36 },
	[10] = { "Q2_K", 256, 84, CODED(CODING_UINT2, 16, OFFSETS, MULTIPLIERS), 80, q2_k_codes, q2_k_multipliers },
	[11] = { "Q3_K", 256, 110, CODED(CODING_UINT3, 16, MULTIPLIERS), 108, q3_k_codes, q3_k_multipliers },
	[12] = { "Q4_K", 256, 144, CODED(CODING_UINT4, 32, OFFSETS, MULTIPLIERS), 0, q4_k_codes, q4_k_multipliers },
	[13] = { "Q5_K", 256, 176, CODED(CODING_UINT5, 32, OFFSETS, MULTIPLIERS), 0, q5_k_codes, q4_k_multipliers },
	[14] = { "Q6_K", 256, 210, CODED(CODING_UINT6, 16, MULTIPLIERS), 208, q6_k_codes, q6_k_multipliers },
	[15] = { "Q8_K", 256, 292 },
	[16] = { "IQ2_XXS", 256, 66 },
	[17] = { "IQ2_XS", 256, 74 },
	[18] = { "IQ3_XXS", 256, 98 },
	[19] = { "IQ1_S", 256, 50 },
	[20] = { "IQ4_NL", 32, 18, CODED(CODING_NL4, 32), 0, q4_0_codes },
	[21] = { "IQ3_S", 256, 110 },
	[22] = { "IQ2_S", 256, 82 },
	[23] = { "IQ4_XS", 256, 136, CODED(CODING_NL4, 32, MULTIPLIERS), 0, iq4_xs_codes, iq4_xs_multipliers },
	[24] = { "I8", 1, 1 },
	[25] = { "I16", 1, 2 },
	[26] = { "I32", 1, 4, DTYPE_I32 },
	[27] = { "I64", 1, 8, DTYPE_I64 },
	[28] = { "F64", 1, 8 },
	[29] = { "IQ1_M", 256, 56 },
	[30] = { "BF16", 1, 2, DTYPE_BF16 },
	[34] = { "TQ1_0", 256, 54 },
	[35] = { "TQ2_0", 256, 66 },
	[39] = { "MXFP4", 32, 17, .quantization = { CODING_E2M1, SCALE_E8M0, 32, .outer_scale = 1 }, 0, mxfp4_codes },
	[40] = { "NVFP4", 64, 36 },
	[41] = { "Q1_0", 128, 18 },
	[42] = { "Q2_0", 64, 18 },
	[43] = { "F8_E4M3", 1, 1, DTYPE_F8_E4M3 },
};

const struct gguf_type *gguf_type_by_number(uint32_t number)
{
	return number < ARRAY_SIZE(types) && types[number].name ? &types[number] : NULL;
}

const struct gguf_type *gguf_type_by_name(const char *name)
{
	for (const struct gguf_type *type = types; type < types + ARRAY_SIZE(types); type++)
		if (type->name && strcasecmp(name, type->name) == 0)
			return type;
	return NULL;
}

uint32_t gguf_type_number(const struct gguf_type *type)
{
	return (uint32_t)(type - types);
}

struct name_list gguf_served_types(void)
{
	struct name_list served = { "" };

	for (const struct gguf_type *type = types; type < types + ARRAY_SIZE(types); type++)
		if (gguf_type_is_served(type))
			name_list_add(&served, type->name);
	return served;
}

/* ---- Runs of blocks ---- */

void gguf_unpack_codes(const struct gguf_type *type, uint8_t *codes, const uint8_t *blocks, size_t count)
{
	for (size_t i = 0; i < count; i++)
		type->unpack_codes(codes + i * type->block_weights, blocks + i * type->block_bytes);
}

static float f16_at(const uint8_t *bytes)
{
	return f16_to_f32((uint16_t)(bytes[0] | bytes[1] << 8));
}

void gguf_unpack_groups(const struct gguf_type *type, struct weight_group *groups, const uint8_t *blocks, size_t count)
{
	const struct quantization *q = &type->quantization;
	const size_t per_block = type->block_weights / q->group;
	struct weight_group common = { .scale_multiplier = 1, .offset_multiplier = 1, .zero = fixed_zero(q) };

	for (; count > 0; count--, blocks += type->block_bytes, groups += per_block) {
		const uint8_t *scale = blocks + type->scale_at;

		common.scale = q->scale_type == SCALE_E8M0 ? e8m0_to_f32(*scale) : f16_at(scale);
		if (q->has_offsets)
			common.offset = q->has_multipliers ? -f16_at(scale + 2) : f16_at(scale + 2);
		for (size_t i = 0; i < per_block; i++)
			groups[i] = common;
		if (q->has_multipliers)
			type->unpack_multipliers(groups, blocks);
	}
}

static float level_of(enum coding coding, uint8_t code, uint8_t zero)
{
	static const float nl4[] = { NL4_VALUES }, e2m1[] = { 0, 0.5f, 1, 1.5f, 2, 3, 4, 6 };

	if (coding == CODING_E2M1)
		return code & 8 ? -e2m1[code & 7] : e2m1[code];
	return coding == CODING_NL4 ? nl4[code] : (float)(code - zero);
}

void gguf_dequantize(const struct gguf_type *type, float *weights, const uint8_t *blocks, size_t count)
{
	struct weight_group groups[GGUF_MAX_BLOCK_WEIGHTS / MIN_GROUP] = { 0 };
	uint8_t codes[GGUF_MAX_BLOCK_WEIGHTS];

	for (; count > 0; count--, blocks += type->block_bytes) {
		type->unpack_codes(codes, blocks);
		gguf_unpack_groups(type, groups, blocks, 1);
		for (size_t i = 0; i < type->block_weights; i++) {
			const struct weight_group *group = &groups[i / type->quantization.group];
			const float level = level_of(type->quantization.coding, codes[i], group->zero);

			*weights++ = group->scale * (float)group->scale_multiplier * level +
				     group->offset * (float)group->offset_multiplier;
		}
	}
}
