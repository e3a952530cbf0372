/* Matrices that round their input.
 *
 * Rounding makes a whole step of a tiny error near a boundary, so no one tolerance is both fair and strict. Identity
 * layers give each rounding exact inputs, and there every decision must be the reference's. In whole layers, each row
 * gets only the slack that its own near misses call for; see allow_for_boundaries(). */
#include <math.h>

#include "common/util.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/probe.h"

/* One long group of 128 and a short one, and a short one of 16. */
#define PROBE_SIZE 136

static const struct random_format probe_formats[] = {
	{ CODING_E4M3, .rounding = ROUNDING_E4M3_STATIC },
	{ CODING_E4M3, .rounding = ROUNDING_E4M3_DYNAMIC },
	{ CODING_E4M3, SCALE_F32, 128, .rounding = ROUNDING_E4M3_DYNAMIC, 128 },
	{ CODING_E4M3, SCALE_F32, 128, .rounding = ROUNDING_E4M3_DYNAMIC, 128, .power_of_two = true },
	{ CODING_E2M1, SCALE_E4M3, 16, .rounding = ROUNDING_NVFP4 },
};

enum site {
	SITE_UP,
	SITE_DOWN,
	SITE_GATE_AND_UP, /* with different scales; y shows their product */
	SITE_TRANSFORMED, /* with an input scale, which comes before the rounding, and an order, which comes after */
	SITE_SHARED_UP,
	SITE_SHARED_DOWN,
	SITE_TO_LATENT,
	SITE_FROM_LATENT,
	N_SITES,
};

static struct layer_desc *layer_for_site(enum site site, struct random_format format)
{
	bool shared = site == SITE_SHARED_UP || site == SITE_SHARED_DOWN;
	struct layer_desc *desc = probe_layer((struct random_layer_options){
		PROBE_SIZE,
		.experts = site < SITE_SHARED_UP ? 2 : 1,
		.shared_width = shared,
		.latent = site >= SITE_TO_LATENT,
		.activation = site == SITE_GATE_AND_UP ? ACTIVATION_SWIGLU : ACTIVATION_IDENTITY,
	});
	struct matrices *stacks[N_SITES] = {
		&desc->routed.up, &desc->routed.down, &desc->routed.up, &desc->routed.up,
		&desc->shared.up, &desc->shared.down, &desc->to_latent, &desc->from_latent,
	};

	format.input_scale = format.input_order = site == SITE_TRANSFORMED;

	struct quantization *q = probe_quantize(desc, stacks[site], desc->routed.count, &format);

	/* Division by a power of two is exact, so one value in 16 is a tie. */
	if (q->rounding.scale != 0)
		q->rounding.scale = exp2f(roundf(log2f(q->rounding.scale)));
	if (site == SITE_GATE_AND_UP) {
		probe_quantize(desc, &desc->routed.gate, desc->routed.count, &format);
		desc->activation.alpha = 0;
	}
	if (shared)
		desc->router.scale = 0;
	return desc;
}

/* Magnitudes differ from one value to the next, and from one run of 16 to the next. */
static void fill_unevenly(struct fixture *fixture, const struct tensor *x, uint32_t row, float size)
{
	float values[PROBE_SIZE];

	random_fill(values, PROBE_SIZE, size, &fixture->random);
	for (uint32_t i = 0; i < PROBE_SIZE; i++)
		values[i] = ldexpf(values[i], -(int)(random_next(&fixture->random) % 4 + (i / 16 + row) % 5 * 3));
	tensor_set_row(x, row, values);
}

/* Rows range from nothing, through less than the smallest amax and scales that are 0 or subnormal, to saturation. */
START_TEST(every_value_is_rounded_as_specified)
{
	static const float sizes[] = { 0, 1e-12f, 1e-3f, 0.1f, 1, 4, 16, 3000 };
	uint32_t rows = 2 * ARRAY_SIZE(sizes);
	enum site site = _i % N_SITES;
	struct fixture fixture = fixture_open(layer_for_site(site, probe_formats[_i / N_SITES]), rows, 0);
	struct request request = probe_request(&fixture, site < SITE_SHARED_UP ? OP_EXPERTS : OP_LAYER, rows);

	for (uint32_t row = 0; row < rows; row++) {
		fill_unevenly(&fixture, &request.x, row, sizes[row / 2]);
		tensor_set_id(&request.ids, row, 0, row % 2);
	}
	run_requests(&fixture, &request, 1);
	request_check_values(&fixture, &request, 0);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

/* With weights that are powers of two the products are exact, and a static scale shows which step came first. */
START_TEST(an_input_is_weighted_before_it_is_rounded)
{
	static const float weights[] = { 0x1p-9f, -0.25f, 64 };
	struct layer_desc *desc = layer_for_site(SITE_UP, probe_formats[_i]);

	desc->weigh_inputs = true;

	struct fixture fixture = fixture_open(desc, ARRAY_SIZE(weights), 0);
	struct request request =
		request_create(&fixture, (struct request_options){ OP_EXPERTS, ARRAY_SIZE(weights), .x = DTYPE_BF16 });

	for (uint32_t row = 0; row < ARRAY_SIZE(weights); row++)
		tensor_fill_row(&request.weights, row, weights[row]);
	run_requests(&fixture, &request, 1);
	request_check_values(&fixture, &request, 0);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

/* Otherwise a client's fault would turn into plausible numbers. In the second row, the scale of NaN's group is 0. */
START_TEST(rounding_does_not_hide_nan)
{
	struct fixture fixture = fixture_open(layer_for_site(SITE_UP, probe_formats[_i]), 2, 0);
	struct request request = request_create(&fixture, (struct request_options){ OP_EXPERTS, 2 });

	tensor_fill_row(&request.x, 1, 0);
	for (uint32_t row = 0; row < 2; row++)
		((float *)tensor_row(&request.x, row))[5] = NAN;
	run_requests(&fixture, &request, 1);
	for (uint32_t row = 0; row < 2; row++)
		ck_assert_float_nan(((float *)tensor_row(&request.y, row))[5]);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

/* W8A8 three ways, W4A8 and NVFP4, and what they may be mixed with. */
static const struct random_format modes[] = {
	{ CODING_E4M3, SCALE_F32, .rounding = ROUNDING_E4M3_STATIC },
	{ CODING_E4M3, SCALE_BF16, .rounding = ROUNDING_E4M3_DYNAMIC },
	{ CODING_E4M3, SCALE_F32, 128, .rounding = ROUNDING_E4M3_DYNAMIC, 128 },
	{ CODING_UINT4, SCALE_F16, 128, true, true, true, .rounding = ROUNDING_E4M3_STATIC },
	{ CODING_E2M1, SCALE_E4M3, 16, .rounding = ROUNDING_NVFP4 },
	{ CODING_UINT8, SCALE_F16, 32, .input_order = true },
	{ CODING_FLOAT },
};

#define ROUNDING_MODES 5

START_TEST(every_mode_is_right_and_batch_invariant)
{
	check_layer_invariance(random_layer_create(
		&(struct random_layer_options){ 136, 24, 4, 3, .formats = &modes[_i], .n_formats = 1 }));
}
END_TEST

static const struct random_layer_options mixed_shapes[] = {
	{ 75, 33, 7, 2, .shared_width = 17, .shared_gate = true, .biases = true },
	{ 24, 140, 7, 1, DTYPE_F16, .activation = ACTIVATION_GEGLU },
	{ 43, 17, 7, 2, .shared_width = 9, .norms = true },
	{ 43, 17, 7, 2, .latent = 35, .activation = ACTIVATION_RELU_SQUARED },
};

START_TEST(each_matrix_rounds_in_its_own_way)
{
	struct random_layer_options shape = mixed_shapes[_i];

	shape.formats = modes;
	shape.n_formats = ARRAY_SIZE(modes);
	check_all_operations(random_layer_create(&shape), 16);
}
END_TEST

/* Scales so small that most inputs saturate: any matrix that took another's scale, or none, would be far off. */
START_TEST(each_matrix_saturates_at_its_own_scale)
{
	struct random_layer_options shape = { 72, 40, 4, 2, .shared_width = 24 };
	struct layer_desc *desc = random_layer_create(&shape);
	struct matrices *stacks[] = {
		&desc->routed.gate, &desc->routed.up, &desc->routed.down,
		&desc->shared.gate, &desc->shared.up, &desc->shared.down,
	};

	for (size_t i = 0; i < ARRAY_SIZE(stacks); i++) {
		uint32_t count = i < 3 ? shape.experts : 1;
		struct quantization *q =
			random_quantize(random_layer_pool(desc), stacks[i], count, &modes[3 + _i], 1, 0);

		for (uint32_t e = 0; e < count; e++)
			q[e].rounding.scale /= i % 3 == 2 ? 1024 : 32;
	}
	check_all_operations(desc, 12);
}
END_TEST

TCase *rounding_tests(void)
{
	TCase *tests = tcase_create("rounding");

	tcase_add_loop_test(tests, every_value_is_rounded_as_specified, 0, ARRAY_SIZE(probe_formats) * N_SITES);
	tcase_add_loop_test(tests, an_input_is_weighted_before_it_is_rounded, 0, ARRAY_SIZE(probe_formats));
	tcase_add_loop_test(tests, rounding_does_not_hide_nan, 0, ARRAY_SIZE(probe_formats));
	tcase_add_loop_test(tests, every_mode_is_right_and_batch_invariant, 0, ROUNDING_MODES);
	tcase_add_loop_test(tests, each_matrix_rounds_in_its_own_way, 0, ARRAY_SIZE(mixed_shapes));
	tcase_add_loop_test(tests, each_matrix_saturates_at_its_own_scale, 0, 2);
	return tests;
}
