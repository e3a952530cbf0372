/* The codings, offsets and multipliers of GGUF's types. */
#include "common/util.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/probe.h"
#include "tests/support/suite.h"

/* Allows for a weight that is a small difference between its scaled code and its offset. */
#define DECODING_FLOOR 1e-6

/* The number of types that come first below, and whose rows need not be whole supergroups. */
#define PLAIN_TYPES 5

/* An odd number of them, so that gate, up and down pair up in many ways. */
static const struct random_format types[] = {
	FORMAT_Q4_1, FORMAT_Q5_0, FORMAT_Q5_1, FORMAT_Q8_0, FORMAT_IQ4_NL, FORMAT_Q2_K,
	FORMAT_Q3_K, FORMAT_Q4_K, FORMAT_Q5_K, FORMAT_Q6_K, FORMAT_IQ4_XS,
};

static struct layer_desc *layer_of(struct random_layer_options shape, const struct random_format *formats, size_t n)
{
	shape.formats = formats;
	shape.n_formats = n;
	return random_layer_create(&shape);
}

/* Row r of x picks column r of the matrix, so that one wrong bit of one code shows. */
START_TEST(every_weight_is_decoded)
{
	const uint32_t size = _i < PLAIN_TYPES ? 96 : SUPERGROUP;
	struct layer_desc *desc = probe_layer((struct random_layer_options){ size, .activation = ACTIVATION_IDENTITY });
	struct matrices *stack = _i % 2 ? &desc->routed.down : &desc->routed.up;

	*stack = random_stack(random_layer_pool(desc), DTYPE_BF16, size, size);
	random_quantize(random_layer_pool(desc), stack, 1, &types[_i], 1, 0);
	probe_check_columns(desc, size, DECODING_FLOOR);
}
END_TEST

START_TEST(each_matrix_has_its_own_type)
{
	const struct random_layer_options shape = {
		512, 256, ARRAY_SIZE(types), 4, .shared_width = 256, .biases = true
	};

	check_all_operations(layer_of(shape, types, ARRAY_SIZE(types)), 7);
}
END_TEST

/* llama.cpp falls back to these types for a row that is no multiple of 256, such as gpt-oss's. */
START_TEST(rows_may_be_any_number_of_groups)
{
	check_all_operations(layer_of((struct random_layer_options){ 160, 32, PLAIN_TYPES, 2 }, types, PLAIN_TYPES), 7);
}
END_TEST

/* Only the up matrix is quantized, and it is narrow, since the emulator is slow. */
START_TEST(each_type_is_batch_invariant)
{
	struct layer_desc *desc = random_layer_create(
		&(struct random_layer_options){ SUPERGROUP, 24, 2, 1, .activation = ACTIVATION_SILU });

	random_quantize(random_layer_pool(desc), &desc->routed.up, 2, &types[_i], 1, 0);
	check_layer_invariance(desc);
}
END_TEST

static const struct {
	struct random_format format;
	double bits; /* A weight takes so many on disk. */
} sizes[] = {
	{ FORMAT_Q4_K, 4.5 }, { FORMAT_Q5_K, 5.5 }, { FORMAT_Q6_K, 6.5625 }, { FORMAT_Q5_0, 5.5 },
	{ FORMAT_Q5_1, 6 },   { FORMAT_Q8_0, 8.5 }, { FORMAT_IQ4_XS, 4.25 },
};

START_TEST(weights_stay_as_small_as_on_disk)
{
	const struct random_layer_options shape = { 768, 768, 1, 1 };
	struct fixture fixture = fixture_open(layer_of(shape, &sizes[_i].format, 1), 1, 0);
	const double on_disk = 3.0 * shape.hidden * shape.width * sizes[_i].bits / 8;

	ck_assert_double_ge((double)fixture.layer->bytes, on_disk);
	ck_assert_double_le((double)fixture.layer->bytes, 1.1 * on_disk);
	fixture_close(&fixture);
}
END_TEST

TCase *gguf_tests(void)
{
	TCase *tests = tcase_create("gguf");

	tcase_add_loop_test(tests, every_weight_is_decoded, 0, ARRAY_SIZE(types));
	tcase_add_test(tests, each_matrix_has_its_own_type);
	tcase_add_test(tests, rows_may_be_any_number_of_groups);
	tcase_add_loop_test(tests, each_type_is_batch_invariant, 0, ARRAY_SIZE(types));
	tcase_add_loop_test(tests, weights_stay_as_small_as_on_disk, 0, ARRAY_SIZE(sizes));
	return tests;
}
