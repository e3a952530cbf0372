#include "checkpoint/container/gguf_types.h"

#include <strings.h>

#include "common/util.h"
#include "common/vectorised.h"

#define MIN_GROUP 16

/* ---- Fields ---- */

/* Each of n bytes holds several fields, which belong to columns that are n apart, the lowest field first. Both helpers
 * are inlined, so that the vectoriser sees constant shifts. */
TEMPLATE void take_fields(uint8_t *restrict codes, const uint8_t *restrict bytes, size_t n, unsigned bits)
{
	const unsigned n_fields = 8 / bits;

#pragma GCC unroll 8
	for (unsigned field = 0; field < n_fields; field++)
		for (size_t i = 0; i < n; i++)
			codes[field * n + i] = bytes[i] >> field * bits & ((1 << bits) - 1);
}

/* Puts such fields above the `low_bits` that the codes have already. */
TEMPLATE void add_fields(uint8_t *restrict codes, const uint8_t *restrict bytes, size_t n, unsigned bits,
			 unsigned low_bits)
{
	const unsigned n_fields = 8 / bits;

#pragma GCC unroll 8
	for (unsigned field = 0; field < n_fields; field++)
		for (size_t i = 0; i < n; i++)
			codes[field * n + i] |= (bytes[i] >> field * bits & ((1 << bits) - 1)) << low_bits;
}

void gguf_locate_fields(const struct gguf_type *type, struct gguf_plane plane, uint32_t bits, uint32_t *positions)
{
	const uint32_t stretch = plane.stretch, end = plane.at + type->block_weights * bits / 8;

	for (uint32_t start = plane.at; start < end; start += stretch)
		for (uint32_t shift = 0; shift < 8; shift += bits)
			for (uint32_t i = 0; i < stretch; i++)
				*positions++ = 8 * (start + i) + shift;
}

/* ---- Multipliers ---- */

VECTORISED static void q2_k_multipliers(uint8_t *restrict scales, uint8_t *restrict offsets,
					const uint8_t *restrict blocks, size_t n)
{
	for (size_t i = 0; i < 16 * n; i++) {
		scales[i] = blocks[i] & 15;
		offsets[i] = blocks[i] >> 4;
	}
}

static void remove_bias(uint8_t *multipliers, size_t n)
{
	for (size_t i = 0; i < n; i++)
		multipliers[i] -= 32;
}

VECTORISED static void q3_k_multipliers(uint8_t *restrict scales, uint8_t *restrict offsets,
					const uint8_t *restrict blocks, size_t n)
{
	take_fields(scales, blocks + 96 * n, 8 * n, 4);
	add_fields(scales, blocks + 104 * n, 4 * n, 2, 4);
	remove_bias(scales, 16 * n);
}

/* Each has six bits. Those of the last four groups keep their top two in the bytes of the first four. */
static void q4_k_multipliers(uint8_t *restrict scales, uint8_t *restrict offsets, const uint8_t *restrict blocks,
			     size_t n)
{
	const uint8_t *first_scales = blocks + 4 * n, *first_offsets = blocks + 8 * n, *rest = blocks + 12 * n;

	for (size_t i = 0; i < 4 * n; i++) {
		scales[i] = first_scales[i] & 63;
		offsets[i] = first_offsets[i] & 63;
		scales[4 * n + i] = first_scales[i] >> 6 << 4 | (rest[i] & 15);
		offsets[4 * n + i] = first_offsets[i] >> 6 << 4 | rest[i] >> 4;
	}
}

static void q6_k_multipliers(uint8_t *restrict scales, uint8_t *restrict offsets, const uint8_t *restrict blocks,
			     size_t n)
{
	memcpy(scales, blocks + 192 * n, 16 * n);
}

static void iq4_xs_multipliers(uint8_t *restrict scales, uint8_t *restrict offsets, const uint8_t *restrict blocks,
			       size_t n)
{
	for (size_t i = 0; i < 4; i++)
		take_fields(scales + 2 * i * n, blocks + (4 + i) * n, n, 4);
	for (size_t i = 0; i < 2; i++)
		add_fields(scales + 4 * i * n, blocks + (2 + i) * n, n, 2, 4);
	remove_bias(scales, 8 * n);
}

/* ---- The types ---- */

#define CODED(coding, group, ...) .quantization = { coding, SCALE_F16, group, .outer_scale = 1, __VA_ARGS__ }
#define OFFSETS .has_offsets = true
#define MULTIPLIERS .has_multipliers = true

/* The index is the number that files use. A type that is not served is listed for its name and its size. After the
 * coding come the places of a block's scale, of its codes' low bits, and of their high bits. */
static const struct gguf_type types[] = {
	[0] = { "F32", 1, 4, DTYPE_F32 },
	[1] = { "F16", 1, 2, DTYPE_F16 },
	[2] = { "Q4_0", 32, 18, CODED(CODING_UINT4, 32), 0, { 2, 16 } },
	[3] = { "Q4_1", 32, 20, CODED(CODING_UINT4, 32, OFFSETS), 0, { 4, 16 } },
	[6] = { "Q5_0", 32, 22, CODED(CODING_UINT5, 32), 0, { 6, 16 }, { 2, 1 } },
	[7] = { "Q5_1", 32, 24, CODED(CODING_UINT5, 32, OFFSETS), 0, { 8, 16 }, { 4, 1 } },
	[8] = { "Q8_0", 32, 34, CODED(CODING_UINT8, 32), 0, { 2, 32 }, .flip = 0x80 },
	[9] = { "Q8_1", 32, 36 },
	[10] = { "Q2_K",
		 256,
		 84,
		 CODED(CODING_UINT2, 16, OFFSETS, MULTIPLIERS),
		 80,
		 { 16, 32 },
		 .unpack_multipliers = q2_k_multipliers },
	[11] = { "Q3_K",
		 256,
		 110,
		 CODED(CODING_UINT3, 16, MULTIPLIERS),
		 108,
		 { 32, 32 },
		 { 0, 32 },
		 .unpack_multipliers = q3_k_multipliers },
	[12] = { "Q4_K",
		 256,
		 144,
		 CODED(CODING_UINT4, 32, OFFSETS, MULTIPLIERS),
		 0,
		 { 16, 32 },
		 .unpack_multipliers = q4_k_multipliers },
	[13] = { "Q5_K",
		 256,
		 176,
		 CODED(CODING_UINT5, 32, OFFSETS, MULTIPLIERS),
		 0,
		 { 48, 32 },
		 { 16, 32 },
		 .unpack_multipliers = q4_k_multipliers },
	[14] = { "Q6_K",
		 256,
		 210,
		 CODED(CODING_UINT6, 16, MULTIPLIERS),
		 208,
		 { 0, 64 },
		 { 128, 32 },
		 .unpack_multipliers = q6_k_multipliers },
	[15] = { "Q8_K", 256, 292 },
	[16] = { "IQ2_XXS", 256, 66 },
	[17] = { "IQ2_XS", 256, 74 },
	[18] = { "IQ3_XXS", 256, 98 },
	[19] = { "IQ1_S", 256, 50 },
	[20] = { "IQ4_NL", 32, 18, CODED(CODING_NL4, 32), 0, { 2, 16 } },
	[21] = { "IQ3_S", 256, 110 },
	[22] = { "IQ2_S", 256, 82 },
	[23] = { "IQ4_XS",
		 256,
		 136,
		 CODED(CODING_NL4, 32, MULTIPLIERS),
		 0,
		 { 8, 16 },
		 .unpack_multipliers = iq4_xs_multipliers },
	[24] = { "I8", 1, 1 },
	[25] = { "I16", 1, 2 },
	[26] = { "I32", 1, 4, DTYPE_I32 },
	[27] = { "I64", 1, 8, DTYPE_I64 },
	[28] = { "F64", 1, 8 },
	[29] = { "IQ1_M", 256, 56 },
	[30] = { "BF16", 1, 2, DTYPE_BF16 },
	[34] = { "TQ1_0", 256, 54 },
	[35] = { "TQ2_0", 256, 66 },
	[39] = { "MXFP4", 32, 17, .quantization = { CODING_E2M1, SCALE_E8M0, 32, .outer_scale = 1 }, 0, { 1, 16 } },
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

/* Sixteen consecutive codes. The lanes are wider than a byte, since not every processor can shift single bytes. */
typedef uint64_t code_vector __attribute__((vector_size(16)));
#define EACH_BYTE UINT64_C(0x0101010101010101)

/* Returns a byte for each bit. */
static uint64_t spread_bits(uint8_t bits)
{
	const uint64_t kept = bits * EACH_BYTE & UINT64_C(0x8040201008040201);

	return (kept + 0x7f * EACH_BYTE) >> 7 & EACH_BYTE;
}

/* Returns the fields of the columns from that at `position` on. A stretch is whole vectors, or one byte of eight bits.
 */
static inline code_vector load_fields(const uint8_t *block, struct gguf_plane plane, uint32_t position, uint32_t bits)
{
	const uint8_t *bytes = block + position / 8;
	code_vector stored;

	if (plane.stretch == 1)
		return (code_vector){ spread_bits(bytes[0]), spread_bits(bytes[1]) };
	memcpy(&stored, bytes, sizeof stored);
	return stored >> position % 8 & ((1U << bits) - 1) * EACH_BYTE;
}

void gguf_unpack_codes(const struct gguf_type *type, uint8_t *codes, const uint8_t *blocks, size_t count)
{
	const struct gguf_type copy =
		*type; /* The stores below could change the original, for all the compiler knows. */
	const uint32_t low = coding_low_bits(copy.quantization.coding),
		       high = coding_bits(copy.quantization.coding) - low;
	uint32_t low_at[GGUF_MAX_BLOCK_WEIGHTS] = { 0 }, high_at[GGUF_MAX_BLOCK_WEIGHTS] = { 0 };

	gguf_locate_fields(type, copy.low, low, low_at);
	if (high)
		gguf_locate_fields(type, copy.high, high, high_at);
	for (; count > 0; count--, blocks += copy.block_bytes)
		for (size_t i = 0; i < copy.block_weights; i += sizeof(code_vector), codes += sizeof(code_vector)) {
			code_vector joined = load_fields(blocks, copy.low, low_at[i], low) ^ copy.flip * EACH_BYTE;

			if (high)
				joined |= load_fields(blocks, copy.high, high_at[i], high) << low;
			memcpy(codes, &joined, sizeof joined);
		}
}

static void set_multipliers(const struct gguf_type *type, struct weight_group *groups, size_t n, const uint8_t *block)
{
	uint8_t scales[SUPERGROUP / MIN_GROUP], offsets[SUPERGROUP / MIN_GROUP];

	type->unpack_multipliers(scales, offsets, block, 1);
	for (size_t i = 0; i < n; i++) {
		groups[i].scale_multiplier = (int8_t)scales[i];
		if (type->quantization.has_offsets)
			groups[i].offset_multiplier = (int8_t)offsets[i];
	}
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
			set_multipliers(type, groups, per_block, blocks);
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
	uint8_t codes[GGUF_MAX_BLOCK_WEIGHTS] = { 0 };

	for (; count > 0; count--, blocks += type->block_bytes) {
		gguf_unpack_codes(type, codes, blocks, 1);
		gguf_unpack_groups(type, groups, blocks, 1);
		for (size_t i = 0; i < type->block_weights; i++) {
			const struct weight_group *group = &groups[i / type->quantization.group];
			const float level = level_of(type->quantization.coding, codes[i], group->zero);

			*weights++ = group->scale * (float)group->scale_multiplier * level +
				     group->offset * (float)group->offset_multiplier;
		}
	}
}
