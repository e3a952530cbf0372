/* The CPU's GEMM takes another path for nearly every number of rows, and another again for inputs rounded to bytes. */
#include <math.h>
#include <stdlib.h>

#include "common/util.h"
#include "kernels/cpu/family.h"
#include "tests/kernels/fixture.h"
#include "tests/kernels/probe.h"

/* The first N_INTEGER can take their inputs as bytes, in groups of 32 but for those whose own groups forbid it. */
static const struct random_format formats[] = {
	{ CODING_UINT4, SCALE_BF16, 32 },
	{ CODING_UINT8, SCALE_BF16 },
	{ CODING_E2M1, SCALE_E8M0, 32 },
	{ CODING_E2M1, SCALE_E4M3, 16 },

	{ CODING_UINT4, SCALE_F16, 128, true },
	{ CODING_UINT4, SCALE_F32, 48, true },
	{ CODING_UINT8, SCALE_F16, 256 },
	{ CODING_UINT8, SCALE_F16, 128, true },
	{ CODING_UINT8, SCALE_F16, 16, true },
	{ CODING_UINT8, SCALE_F16, 16 },
	{ CODING_UINT6, SCALE_F16, 96 },
	{ CODING_UINT5, SCALE_F16, 16, .has_offsets = true },
	FORMAT_Q8_0,
	FORMAT_Q4_0,
	FORMAT_Q4_1,
	FORMAT_Q5_0,
	FORMAT_IQ4_NL,
	FORMAT_Q2_K,
	FORMAT_Q3_K,
	FORMAT_Q4_K,
	FORMAT_Q5_K,
	FORMAT_Q6_K,
	FORMAT_IQ4_XS,

	{ CODING_E4M3, SCALE_F32, 128 },
	{ CODING_FLOAT },
	{ CODING_E2M1, SCALE_E4M3, 16, .rounding = ROUNDING_NVFP4 },
};

#define N_INTEGER 23
#define N_WITHOUT_ZEROS 4

/* Returns the nearest size that a matrix of the format can have for its inputs. */
static uint32_t fit(const struct random_format *format, uint32_t size)
{
	return ROUND_UP(size, format->has_multipliers ? SUPERGROUP : format->has_offsets ? format->group : 1);
}

static struct fixture open_allowing_integers(struct layer_desc *desc, uint32_t rows, size_t format)
{
	desc->allow_integer_inputs = true;

	struct fixture fixture = fixture_open(desc, rows, 0);

	ck_assert_int_eq(fixture.layer->rounds_inputs,
			 format < N_INTEGER && !strstr(fixture.backend->description, "portable"));
	return fixture;
}

/* Some rows are long enough for the tallest GEMMs to work in bands, and most sizes are no multiple of a tile's. */
START_TEST(every_height_gives_the_same_bits)
{
	static const uint32_t heights[] = { 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 25, 48, 49, 96, 97 }, rows = 396;
	const size_t format = _i % ARRAY_SIZE(formats);
	const bool exact = (size_t)_i == format, is_long = exact && (format < 2 || format >= N_INTEGER);
	struct layer_desc *desc = random_layer_create(&(struct random_layer_options){
		fit(&formats[format], is_long ? 1403 : 208), fit(&formats[format], is_long ? 80 : 75), 1, 1,
		.formats = &formats[format], .n_formats = 1 });
	struct fixture fixture = exact ? fixture_open(desc, rows, 1) : open_allowing_integers(desc, rows, format);
	struct request request = request_create(&fixture, (struct request_options){ OP_EXPERTS, rows });

	run_requests(&fixture, &request, 1);

	struct outputs whole = request_take_outputs(&request);

	for (uint32_t i = 0, row = 0; i < ARRAY_SIZE(heights); row += heights[i++]) {
		struct segment segment = request_segment(&request, row, heights[i]);

		run_segments(&fixture, &segment, 1);
	}
	request_expect_outputs(&request, whole, "at another height");
	free(whole.bytes);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

/* Inputs that rounding leaves as they are must give the reference's result. The last row is as large as they come, so
 * that no sum may saturate. */
START_TEST(bytes_multiply_exactly)
{
	enum {
		MOST = 512,
		ROWS = 9
	};
	const uint32_t size = fit(&formats[_i], 300);
	struct layer_desc *desc = probe_layer((struct random_layer_options){ size, .activation = ACTIVATION_IDENTITY });
	uint64_t random = _i;

	desc->routed.up = random_stack(random_layer_pool(desc), DTYPE_BF16, size, size);
	random_quantize(random_layer_pool(desc), &desc->routed.up, 1, &formats[_i], 1, 0);

	struct fixture fixture = open_allowing_integers(desc, ROWS, _i);
	struct request request = probe_request(&fixture, OP_EXPERTS, ROWS);

	for (uint32_t row = 0; row < ROWS; row++) {
		float values[MOST];

		for (int i = 0; i < MOST; i++) {
			const int code =
				i % 16 == 3 || row == ROWS - 1 ? -127 : (int)(random_next(&random) % 255) - 127;

			values[i] = ldexpf((float)code, -5 - i / 32 % 3);
		}
		tensor_set_row(&request.x, row, values);
	}
	run_requests(&fixture, &request, 1);
	request_check(&fixture, &request);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

/* Runs the same rows on a new layer. The caller frees the result's bytes. */
static struct outputs run_on(const char *family, const struct random_format *format)
{
	const struct target saved = target;
	struct layer_desc *desc = random_layer_create(&(struct random_layer_options){
		fit(format, 300), fit(format, 75), 3, 2, .formats = format, .n_formats = 1 });

	desc->allow_integer_inputs = true;
	target.isa = family;

	struct fixture fixture = fixture_open(desc, 23, 1);
	struct request request = request_create(&fixture, (struct request_options){ OP_LAYER, 23, .x = DTYPE_BF16 });

	run_requests(&fixture, &request, 1);

	struct outputs outputs = request_take_outputs(&request);

	request_free(&fixture, &request);
	fixture_close(&fixture);
	target = saved;
	return outputs;
}

/* Integer sums are exact, and the BF16 dot product adds in the order of the other kernels. So every family but the
 * portable one gives the bits of the plainest, which is avx2 or neon. */
START_TEST(families_give_the_same_bits)
{
	struct family families[MAX_FAMILIES];
	const size_t n = family_list(families);
	const char *plainest =
		n == 1 || (target.isa && strcmp(target.isa, "portable") == 0) ? "portable" : families[n - 2].name;
	struct outputs got = run_on(target.isa, &formats[_i]), expected = run_on(plainest, &formats[_i]);

	ck_assert_mem_eq(got.bytes, expected.bytes, got.size);
	free(got.bytes);
	free(expected.bytes);
}
END_TEST

/* Through identity matrices, which round twice. */
START_TEST(inputs_go_to_bf16_only_if_allowed)
{
	enum {
		SIZE = 107
	};
	struct layer_desc *desc = probe_layer((struct random_layer_options){ SIZE, .activation = ACTIVATION_IDENTITY });

	desc->allow_bf16_inputs = _i;

	struct fixture fixture = fixture_open(desc, 1, 0);
	struct request request =
		request_create(&fixture, (struct request_options){ OP_EXPERTS, 1, .no_weights = true });
	const float *x = tensor_row(&request.x, 0), *y = tensor_row(&request.y, 0);

	ck_assert_int_eq(fixture.layer->rounds_inputs, _i && strstr(fixture.backend->description, "-bf16"));
	run_requests(&fixture, &request, 1);
	for (size_t i = 0; i < SIZE; i++)
		ck_assert_float_eq(y[i], fixture.layer->rounds_inputs ? bf16_to_f32(f32_to_bf16(x[i])) : x[i]);
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

static float largest_magnitude(const float *values, size_t n)
{
	float largest = 0;

	for (size_t i = 0; i < n; i++)
		largest = fmaxf(largest, fabsf(values[i]));
	return largest;
}

/* Through an identity matrix. One group is all zeros, and the last is short. */
START_TEST(inputs_go_to_the_nearest_step_of_their_group)
{
	enum {
		SIZE = 107
	};
	struct layer_desc *desc = probe_layer((struct random_layer_options){ SIZE, .activation = ACTIVATION_IDENTITY });
	const size_t group = formats[_i].group % 32 ? 16 : 32;

	probe_quantize(desc, &desc->routed.up, 1, &formats[_i])->outer_scale = 1;

	struct fixture fixture = open_allowing_integers(desc, 1, _i);
	struct request request =
		request_create(&fixture, (struct request_options){ OP_EXPERTS, 1, .no_weights = true });
	const float *y = tensor_row(&request.y, 0);
	float *x = tensor_row(&request.x, 0);

	memset(x + 32, 0, 32 * sizeof *x);
	run_requests(&fixture, &request, 1);
	for (size_t i = 0; i < SIZE; i++) {
		const size_t first = i - i % group;
		const float step = largest_magnitude(x + first, MIN(group, SIZE - first)) / 127;
		const float want = fixture.layer->rounds_inputs && step > 0 ? rintf(x[i] / step) * step : x[i];

		expect(fabsf(y[i] - want) <= step / 1000, "input %zu went from %g to %g, not %g", i, x[i], y[i], want);
	}

	x[_i] = _i % 2 ? NAN : INFINITY;
	run_requests(&fixture, &request, 1);
	ck_assert(!isfinite(y[_i]));
	request_free(&fixture, &request);
	fixture_close(&fixture);
}
END_TEST

TCase *cpu_tile_tests(void)
{
	TCase *tests = tcase_create("tiles");

	tcase_add_loop_test(tests, every_height_gives_the_same_bits, 0, ARRAY_SIZE(formats) + N_INTEGER + 1);
	tcase_add_loop_test(tests, bytes_multiply_exactly, 0, N_INTEGER);
	tcase_add_loop_test(tests, inputs_go_to_the_nearest_step_of_their_group, 0, N_WITHOUT_ZEROS);
	tcase_add_loop_test(tests, families_give_the_same_bits, 0, ARRAY_SIZE(formats));
	tcase_add_loop_test(tests, inputs_go_to_bf16_only_if_allowed, 0, 2);
	return tests;
}
