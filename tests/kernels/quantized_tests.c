/* Quantized weights with exact activations. */
#include <math.h>
#include <stdlib.h>

#include "common/util.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/probe.h"
#include "tests/support/suite.h"

/* Allows for a weight that is decoded as code * scale - zero * scale in F32. It is under E4M3's smallest step. */
#define DECODING_FLOOR 1e-6

/* Every coding with and without zeros. */
static const struct random_format codings[] = {
	{ CODING_E4M3 }, { CODING_UINT8 }, { CODING_UINT8, .asymmetric = true },
	{ CODING_E2M1 }, { CODING_UINT4 }, { CODING_UINT4, .asymmetric = true },
};

/* For 200 and 75 columns, each but 0 leaves a short last group, and the largest is longer than a row. */
static const uint32_t groups[] = { 0, 16, 32, 48, 64, 128, 256 };

#define SCALE_TYPES (SCALE_E8M0 + 1)

/* Each expert is in a format of its own and shown alone. */
static void check_each_expert(struct layer_desc *desc)
{
	uint32_t experts = desc->routed.count, rows = 2 * experts;
	struct fixture fixture = fixture_open(desc, rows, 0);
	struct request request =
		request_create(&fixture, (struct request_options){ OP_EXPERTS, rows, 1, .no_weights = true });

	for (uint32_t row = 0; row < rows; row++)
		tensor_set_id(&request.ids, row, 0, row % experts);
	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}

START_TEST(every_coding_scale_type_and_group)
{
	struct random_format formats[ARRAY_SIZE(groups)];

	for (size_t i = 0; i < ARRAY_SIZE(groups); i++) {
		formats[i] = codings[_i / SCALE_TYPES];
		formats[i].scale_type = _i % SCALE_TYPES;
		formats[i].group = groups[i];
		formats[i].outer_scale = (i + _i) % 2;
	}
	check_each_expert(random_layer_create(&(struct random_layer_options){
		200, 75, ARRAY_SIZE(formats), 1, .formats = formats, .n_formats = ARRAY_SIZE(formats) }));
}
END_TEST

static int read_every_code(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
			   struct error *err)
{
	enum coding coding = matrix_quantization(stack, index)->coding;
	uint8_t *codes = out;

	for (size_t i = 0; i < (size_t)n_rows * stack->cols; i++) {
		uint8_t code = (first_row + i / stack->cols) * 37 + i % stack->cols * 11;

		if (coding == CODING_E4M3 && isnan(e4m3_to_f32(code)))
			code--;
		codes[i] = coding == CODING_UINT4 || coding == CODING_E2M1 ? code % 16 : code;
	}
	return 0;
}

/* Row r of x picks column r of a matrix. A zero point that is off by one is under 1% of the whole, but not of this. */
START_TEST(every_weight_is_decoded)
{
	enum {
		SIZE = 80
	};
	struct random_format format = codings[_i / 2];
	struct layer_desc *desc = probe_layer((struct random_layer_options){ SIZE, .activation = ACTIVATION_IDENTITY });
	struct matrices *stack = _i % 2 ? &desc->routed.down : &desc->routed.up;

	format.group = 32;
	format.scale_type = SCALE_BF16;
	random_quantize(random_layer_pool(desc), stack, 1, &format, 1, 0);
	stack->read = read_every_code;
	probe_check_columns(desc, SIZE, DECODING_FLOOR);
}
END_TEST

/* As they are published, with the size of a weight on disk. */
static const struct {
	struct random_format format;
	double bits;
} published[] = {
	{ { CODING_E4M3, SCALE_F32, 128 }, 8 },
	{ { CODING_E4M3, SCALE_F32 }, 8 },
	{ { CODING_UINT8, SCALE_BF16 }, 8 },
	{ { CODING_UINT8, SCALE_F16, 128, true }, 8 + 24.0 / 128 },
	{ { CODING_UINT4, SCALE_BF16, 32 }, 4 + 16.0 / 32 },
	{ { CODING_UINT4, SCALE_F16, 32, true }, 4 + 20.0 / 32 },
	{ { CODING_UINT4, SCALE_F16, 128, true, .input_order = true }, 4 + 20.0 / 128 },
	{ { CODING_UINT4, SCALE_F16, 128, true, .input_scale = true }, 4 + 20.0 / 128 },
	{ { CODING_E2M1, SCALE_E8M0, 32 }, 4 + 8.0 / 32 },
	{ { CODING_E2M1, SCALE_E4M3, 16 }, 4 + 8.0 / 16 },
};

static struct layer_desc *published_layer(struct random_layer_options shape, size_t index)
{
	shape.formats = &published[index].format;
	shape.n_formats = 1;
	return random_layer_create(&shape);
}

/* Gemma 4's width, and a quarter of its hidden size: short rows, and no multiple of 128. */
START_TEST(weights_stay_as_small_as_on_disk)
{
	struct random_layer_options shape = { 704, 704, 1, 1 };
	struct fixture fixture = fixture_open(published_layer(shape, _i), 1, 0);
	double on_disk = 3.0 * shape.hidden * shape.width * published[_i].bits / 8;

	ck_assert_double_ge((double)fixture.layer->bytes, on_disk);
	ck_assert_double_le((double)fixture.layer->bytes, 1.1 * on_disk);
	check_batch(&fixture, &(struct request_options){ OP_EXPERTS, 1 }, 1);
	fixture_close(&fixture);
}
END_TEST

START_TEST(published_formats_are_batch_invariant)
{
	check_layer_invariance(published_layer((struct random_layer_options){ 136, 40, 4, 3 }, _i));
}
END_TEST

/* An odd number of them, so that gate, up and down pair up in many ways. Floats must ignore the other fields. */
static const struct random_format mixture[] = {
	{ CODING_UINT4, SCALE_F16, 32, true, .input_order = true },
	{ CODING_UINT4, SCALE_F16, 32, true, .input_order = true, .input_scale = true },
	{ CODING_E4M3, SCALE_F32, 128 },
	{ CODING_FLOAT, SCALE_E4M3, 16, true, true, true, true, ROUNDING_NVFP4 },
	{ CODING_E2M1, SCALE_E4M3, 16, .input_scale = true },
	{ CODING_UINT8, SCALE_BF16, .outer_scale = true },
	{ CODING_E2M1, SCALE_E8M0, 32 },
};

/* The last two are longer than a pass along K is likely to be. */
static const struct random_layer_options mixed_shapes[] = {
	{ 136, 72, 7, 3, .shared_width = 40, .shared_gate = true, .biases = true },
	{ 75, 33, 7, 2, DTYPE_F16, .shared_width = 17, .norms = true, .activation = ACTIVATION_GEGLU_TANH },
	{ 43, 65, 7, 2, DTYPE_F32, .shared_width = 9, .latent = 50, .activation = ACTIVATION_RELU_SQUARED },
	{ 1, 1, 7, 7, .biases = true },
	{ 17, 15, 7, 3, .shared_width = 3, .latent = 31 },
	{ 2090, 9, 7, 2 },
	{ 10, 2090, 7, 1 },
};

static struct layer_desc *mixed_layer(struct random_layer_options shape)
{
	shape.formats = mixture;
	shape.n_formats = ARRAY_SIZE(mixture);
	return random_layer_create(&shape);
}

START_TEST(each_matrix_has_its_own_format)
{
	struct layer_desc *desc = mixed_layer(mixed_shapes[_i]);

	desc->weigh_inputs = _i == 4;
	check_all_operations(desc, 7);
}
END_TEST

START_TEST(a_mixture_is_batch_invariant)
{
	check_layer_invariance(mixed_layer((struct random_layer_options){ 72, 40, 4, 3, .shared_width = 24 }));
}
END_TEST

/* Often the shared expert is left alone, and sometimes the down projection. */
START_TEST(one_stack_alone_is_quantized)
{
	struct random_layer_options shape = { 72, 40, 3, 2, _i % 2 ? DTYPE_F16 : DTYPE_BF16, 24, .latent = 48 };
	struct layer_desc *desc = random_layer_create(&shape);
	struct matrices *stacks[] = {
		&desc->routed.gate, &desc->routed.up,	&desc->routed.down, &desc->shared.gate,
		&desc->shared.up,   &desc->shared.down, &desc->to_latent,   &desc->from_latent,
	};

	random_quantize(random_layer_pool(desc), stacks[_i], _i < 3 ? shape.experts : 1, mixture, 1, 0);
	check_all_operations(desc, 3);
}
END_TEST

/* A decoder that takes a short cut through F16 would turn these into 0 or infinity. */
START_TEST(scales_far_from_one)
{
	struct random_format format = codings[_i];
	struct layer_desc *desc =
		random_layer_create(&(struct random_layer_options){ 75, 43, 2, 1, .activation = ACTIVATION_IDENTITY });
	struct matrices *stacks[] = { &desc->routed.up, &desc->routed.down };

	format.group = 32;
	format.scale_type = _i % 2 ? SCALE_F32 : SCALE_E8M0;
	for (size_t i = 0; i < ARRAY_SIZE(stacks); i++) {
		struct quantization *q = random_quantize(random_layer_pool(desc), stacks[i], 2, &format, 1, 0);

		/* The random scales make up for these. */
		q[0].outer_scale = 0x1p40f;
		q[1].outer_scale = 0x1p-40f;
	}
	check_each_expert(desc);
}
END_TEST

static int fail_to_read(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
			struct weight_group *out, struct error *err)
{
	return error_set(err, -EIO, "the scales are on fire");
}

START_TEST(a_failed_load_of_scales_harms_nothing)
{
	struct fixture fixture = fixture_open(mixed_layer(mixed_shapes[0]), 2, 0);
	struct layer_desc broken = *fixture.desc;
	struct backend_layer *layer;
	struct error err;

	broken.shared.down.read_groups = fail_to_read;
	assert_fails(backend_load(fixture.backend, fixture.context, &broken, &layer, &err), -EIO,
		     "the scales are on fire");
	broken.routed.up.read_groups = NULL;
	assert_fails(backend_load(fixture.backend, fixture.context, &broken, &layer, &err), -EINVAL,
		     "scales are missing");
	check_batch(&fixture, &(struct request_options){ OP_LAYER, 2 }, 1);
	fixture_close(&fixture);
}
END_TEST

TCase *quantized_tests(void)
{
	TCase *tests = tcase_create("quantized");

	tcase_add_loop_test(tests, every_coding_scale_type_and_group, 0, ARRAY_SIZE(codings) * SCALE_TYPES);
	tcase_add_loop_test(tests, every_weight_is_decoded, 0, 2 * ARRAY_SIZE(codings));
	tcase_add_loop_test(tests, weights_stay_as_small_as_on_disk, 0, ARRAY_SIZE(published));
	tcase_add_loop_test(tests, published_formats_are_batch_invariant, 0, ARRAY_SIZE(published));
	tcase_add_loop_test(tests, each_matrix_has_its_own_format, 0, ARRAY_SIZE(mixed_shapes));
	tcase_add_test(tests, a_mixture_is_batch_invariant);
	tcase_add_loop_test(tests, one_stack_alone_is_quantized, 0, 8);
	tcase_add_loop_test(tests, scales_far_from_one, 0, ARRAY_SIZE(codings));
	tcase_add_test(tests, a_failed_load_of_scales_harms_nothing);
	return tests;
}
