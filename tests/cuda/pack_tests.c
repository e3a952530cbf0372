/* The packed layout, against its definition in terms of address bits. */
#include <stdlib.h>

#include "common/util.h"
#include "kernels/cuda/pack.h"
#include "tests/cuda/cuda_tests.h"

static const struct quantization floats = { CODING_FLOAT };

/* The 128-byte swizzle of the PTX manual: bits 7 to 9 of a byte's offset are XORed into bits 4 to 6. */
static uint16_t packed_value(const struct packing *packing, const uint16_t *tiles, size_t row, size_t col)
{
	size_t offset = (row / 64 * packing->k_tiles + col / 64) * 8192 + row % 64 * 128 + col % 64 * 2;

	return tiles[(offset ^ (offset >> 7 & 7) << 4) / 2];
}

START_TEST(every_value_lands_in_its_place_and_the_padding_is_untouched)
{
	enum {
		ROWS = 70,
		COLS = 141
	};
	const uint32_t parts = _i;
	const struct packing packing = packing_of(&floats, DTYPE_BF16, parts, ROWS, COLS);
	uint16_t *tiles = calloc(1, packing_bytes(&packing)), values[COLS];
	size_t wrong = 0;

	ck_assert_uint_eq(packing_bytes(&packing), sizeof(uint16_t[128][192]) * parts);
	for (uint32_t source = 0; source < parts * ROWS; source++) {
		for (uint32_t col = 0; col < COLS; col++)
			values[col] = 1 + source * COLS + col;
		pack_row(&packing, tiles, packing_row(&packing, source / ROWS, source % ROWS), values, DTYPE_BF16);
	}
	for (uint32_t packed = 0; packed < parts * 128; packed++) {
		uint32_t part = packed / 8 % parts, row = packed / (8 * parts) * 8 + packed % 8;

		for (uint32_t col = 0; col < 192; col++)
			wrong += packed_value(&packing, tiles, packed, col) !=
				 (row < ROWS && col < COLS ? 1 + (part * ROWS + row) * COLS + col : 0);
	}
	ck_assert_uint_eq(wrong, 0);
	free(tiles);
}
END_TEST

START_TEST(other_dtypes_are_rounded_to_nearest_even)
{
	const struct packing packing = packing_of(&floats, DTYPE_BF16, 1, 2, 3);
	const float f32[] = { 0x1.01p0F, 0x1.03p0F, -0x1.0101p0F };
	const uint16_t f16[] = { 0x3c04, 0x3c0c, 0xbc05 }; /* 1 + 4, 12 and 5 times 2^-10 */
	const uint16_t expected[] = { 0x3f80, 0x3f82, 0xbf81 };
	uint16_t tile[PACK_TILE * PACK_TILE] = { 0 };

	pack_row(&packing, tile, 0, f32, DTYPE_F32);
	pack_row(&packing, tile, 1, f16, DTYPE_F16);
	for (uint32_t row = 0; row < 2; row++)
		for (uint32_t col = 0; col < 3; col++)
			ck_assert_uint_eq(packed_value(&packing, tile, row, col), expected[col]);
}
END_TEST

/* The drawing in pack.h. A code of all ones sets its pair's bits, in the lane's two words. */
START_TEST(e2m1_codes_are_scattered_as_drawn)
{
	static const char *const drawn[] = { "0671112000771222", "6444533367455536" };
	static const struct quantization mxfp4 = { CODING_E2M1, SCALE_E8M0, 32 };
	const struct packing packing = packing_of(&mxfp4, DTYPE_BF16, 1, PACK_TILE, PACK_TILE);
	const uint32_t pair = _i / 2, odd = _i % 2;
	uint32_t tile[PACK_TILE_BYTES(4) / sizeof(uint32_t)] = { 0 };
	uint8_t codes[PACK_TILE] = { 0 };

	codes[pair / 2 * 8 + odd] = 0xf;
	pack_codes(&packing, (uint8_t *)tile, pair % 2 * 8, codes, 32, NULL, &(struct packed_facts){ 0 });
	for (uint32_t word = 0; word < 2; word++) {
		const uint32_t halves = (tile[word] | tile[word] >> 16) & UINT16_MAX;

		for (uint32_t bit = 0; bit < 16; bit++)
			ck_assert_uint_eq(halves >> bit & 1, drawn[word][15 - bit] == (char)('0' + pair));
	}
}
END_TEST

/* docs/internals/cuda.md has these figures. */
static const struct {
	struct random_format format;
	double bits;
} sizes[] = {
	{ FORMAT_Q8_0, 8.5 },
	{ FORMAT_Q4_0, 4.5 },
	{ FORMAT_Q4_1, 5 },
	{ FORMAT_Q5_0, 5.5 },
	{ FORMAT_Q5_1, 6 },
	{ FORMAT_IQ4_NL, 4.5 },
	{ FORMAT_Q2_K, 5.125 },
	{ FORMAT_Q3_K, 4.5625 },
	{ FORMAT_Q4_K, 4.625 },
	{ FORMAT_Q5_K, 5.625 },
	{ FORMAT_Q6_K, 6.5625 },
	{ FORMAT_IQ4_XS, 4.3125 },
	{ { CODING_E2M1, SCALE_E8M0, 32 }, 4.25 },
};

START_TEST(each_type_of_gguf_takes_so_many_bits_for_a_weight)
{
	const struct random_layer_options shape = { 2048, 768, 1, 1, .formats = &sizes[_i].format, .n_formats = 1 };
	struct layer_desc *desc = random_layer_create(&shape);
	const struct packing packing =
		packing_of(desc->routed.up.quantization, DTYPE_BF16, 1, shape.width, shape.hidden);

	ck_assert_double_eq((double)(packing_bytes(&packing) + packing_scale_bytes(&packing)),
			    sizes[_i].bits / 8 * shape.width * shape.hidden);
	random_layer_free(desc);
}
END_TEST

TCase *pack_tests(void)
{
	TCase *tests = tcase_create("pack");

	tcase_add_loop_test(tests, every_value_lands_in_its_place_and_the_padding_is_untouched, 1, 3);
	tcase_add_test(tests, other_dtypes_are_rounded_to_nearest_even);
	tcase_add_loop_test(tests, e2m1_codes_are_scattered_as_drawn, 0, 16);
	tcase_add_loop_test(tests, each_type_of_gguf_takes_so_many_bits_for_a_weight, 0, ARRAY_SIZE(sizes));
	return tests;
}
