/* The CPU back end works in F32 throughout, so each single weight, scale, rounding and activation can be read back and
 * compared with the scalar code: a tolerance on a long sum would hide one wrong code. */
#include "tests/kernels/cpu_exact_tests.h"

#include <math.h>
#include <stdlib.h>

#include "common/util.h"
#include "tests/kernels/fixture.h"
#include "tests/support/e2m1.h"

/* A matrix given by formulas. */
struct probe {
	uint32_t rows, cols; /* cols <= rows */
	enum dtype dtype;
	struct quantization q;
	uint32_t (*code)(uint32_t row, uint32_t col); /* of a float, its bits */
	float (*scale)(enum scale_type type, uint32_t row, uint32_t group);
	enum activation_kind activation; /* ungated */
};

static uint8_t zero_at(const struct quantization *q, uint32_t row, uint32_t group)
{
	if (q->coding == CODING_UINT4)
		return q->asymmetric ? (row + 5 * group) % 17 : 8;
	return q->asymmetric ? (row * 3 + 5 * group) % 256 : 128;
}

static int read_codes(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows, void *out,
		      struct error *err)
{
	const struct probe *probe = stack->source;
	size_t size = probe->q.coding == CODING_FLOAT ? dtype_size(stack->dtype) : 1;

	for (size_t i = 0; i < (size_t)n_rows * stack->cols; i++)
		memcpy((char *)out + i * size, &(uint32_t){ probe->code(first_row + i / stack->cols, i % stack->cols) },
		       size);
	return 0;
}

static int read_groups(const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
		       struct weight_group *out, struct error *err)
{
	const struct probe *probe = stack->source;
	uint32_t groups = DIV_ROUND_UP(stack->cols, probe->q.group);

	for (uint32_t i = 0; i < n_rows * groups; i++) {
		out[i].scale = probe->scale(probe->q.scale_type, first_row + i / groups, i % groups);
		out[i].zero = zero_at(&probe->q, first_row + i / groups, i % groups);
	}
	return 0;
}

static struct matrices stack_of(const struct probe *probe)
{
	enum dtype dtype = probe->dtype ? probe->dtype : DTYPE_F32;

	return (struct matrices){ dtype, probe->rows, probe->cols, &probe->q, read_codes, read_groups, probe };
}

static uint32_t f32_identity(uint32_t row, uint32_t col)
{
	return f32_bits(row == col);
}

/* y = probe * activation(x), for n rows of x that each have probe->rows values and use the first probe->cols. Release
 * the result with free(). */
static float *run_probe(const struct probe *probe, const float *x, uint32_t n)
{
	struct probe identity = { probe->cols, probe->rows, .code = f32_identity };
	struct layer_desc *desc = random_layer_create(&(struct random_layer_options){ probe->rows, probe->cols, 1, 1 });

	desc->activation.kind = probe->activation ? probe->activation : ACTIVATION_IDENTITY;
	desc->routed.gate = (struct matrices){ 0 };
	desc->routed.up = stack_of(&identity);
	desc->routed.down = stack_of(probe);

	struct fixture fixture = fixture_open(desc, n, 0);
	struct request request = request_create(&fixture, (struct request_options){ OP_LAYER, n });

	memcpy(request.x.data, x, sizeof *x * n * probe->rows);
	run_requests(&fixture, &request, 1);

	float *y = tensor_floats(&request.y);

	request_free(&fixture, &request);
	fixture_close(&fixture);
	return y;
}

static bool same(float a, float b)
{
	return a == b || (isnan(a) && isnan(b));
}

/* ---- Weights and scales ---- */

static float weight_at(const struct probe *probe, uint32_t row, uint32_t col)
{
	const struct quantization *q = &probe->q;
	uint32_t code = probe->code(row, col);

	if (q->coding == CODING_FLOAT)
		return probe->dtype == DTYPE_F16 ? f16_to_f32(code) : bf16_to_f32(code);

	float value = q->coding == CODING_E4M3	 ? e4m3_to_f32(code)
		      : q->coding == CODING_E2M1 ? e2m1_to_f32(code)
						 : (float)((int)code - zero_at(q, row, col / q->group));

	return value * probe->scale(q->scale_type, row, col / q->group) * q->outer_scale;
}

/* Reads each column back with a row of x that has a single 1. */
static void check_weights(const struct probe *probe)
{
	float *x = calloc((size_t)probe->cols * probe->rows, sizeof *x);

	ck_assert_ptr_nonnull(x);
	for (size_t col = 0; col < probe->cols; col++)
		x[col * probe->rows + col] = 1;

	float *y = run_probe(probe, x, probe->cols);

	for (uint32_t row = 0; row < probe->rows; row++) {
		bool poisoned = false;

		for (uint32_t col = 0; col < probe->cols; col++)
			poisoned |= isnan(weight_at(probe, row, col));
		for (uint32_t col = 0; col < probe->cols; col++) {
			float want = poisoned ? NAN : weight_at(probe, row, col), got = y[col * probe->rows + row];

			if (!same(got, fpclassify(want) == FP_SUBNORMAL ? 0 : want))
				ck_abort_msg("row %u, column %u: code %#x gave %g, not %g", row, col,
					     probe->code(row, col), got, want);
		}
	}
	free(y);
	free(x);
}

static uint32_t row_number(uint32_t row, uint32_t col)
{
	return row;
}

START_TEST(every_16_bit_weight_is_decoded)
{
	check_weights(&(struct probe){ UINT16_MAX + 1, 1, _i ? DTYPE_F16 : DTYPE_BF16, .code = row_number });
}
END_TEST

/* These put every code in every place of a word. Only the first few rows have the ones that are NaN in E4M3. */
static uint32_t any_byte(uint32_t row, uint32_t col)
{
	uint32_t code = (row + 37 * col) % 256;

	return code % 128 == 127 && row >= 16 && col >= 8 ? 0 : code;
}

static uint32_t any_nibble(uint32_t row, uint32_t col)
{
	return (row + 3 * col + col / 16) % 16;
}

/* The first group's scale is the row's own, and covers the whole of a one-byte type. */
static float any_scale(enum scale_type type, uint32_t row, uint32_t group)
{
	if (group > 0)
		return ldexpf(1, (int)((row + group) % 5));

	switch (type) {
	case SCALE_E4M3:
		return e4m3_to_f32(row);
	case SCALE_E8M0: /* but for the ends, where products leave the normal range */
		return e8m0_to_f32(row % 256 == 255 ? 255 : MIN(MAX(row % 256, 20), 235));
	case SCALE_F16:
		return f16_to_f32((row * 119 % 0x7c00) | row << 15);
	case SCALE_BF16:
		return bf16_to_f32((0x3000 + row * 29) | row << 15);
	default:
		return 1 / ((float)row - 99.5f);
	}
}

static const struct {
	enum coding coding;
	bool asymmetric;
} codings[] = {
	{ CODING_E4M3 },  { CODING_UINT8 },	  { CODING_UINT8, true },
	{ CODING_UINT4 }, { CODING_UINT4, true }, { CODING_E2M1 },
};

/* The widths end in a part of a group and of a word, and the height in a part of a panel. */
START_TEST(every_code_and_scale_is_decoded)
{
	enum coding coding = codings[_i].coding;

	for (enum scale_type type = SCALE_F32; type <= SCALE_E8M0; type++) {
		uint32_t cols = 35 + 2 * type;

		check_weights(&(struct probe){
			.rows = 259,
			.cols = cols,
			.q = { coding, type, type == SCALE_F32 ? cols : 16, codings[_i].asymmetric, 0.25f },
			.code = coding == CODING_UINT4 || coding == CODING_E2M1 ? any_nibble : any_byte,
			.scale = any_scale,
		});
	}
}
END_TEST

/* ---- Roundings ---- */

static uint32_t uint8_identity(uint32_t row, uint32_t col)
{
	return 128 + (row == col);
}

static float no_scale(enum scale_type type, uint32_t row, uint32_t group)
{
	return 1;
}

static float rounded(const struct rounding *rounding, const float *row, uint32_t length, uint32_t col)
{
	float amax = ROUNDING_MIN_AMAX, scale = rounding->scale;

	for (uint32_t i = 0; i < length && rounding->group; i++)
		if (i / rounding->group == col / rounding->group)
			amax = fmaxf(amax, fabsf(row[i]));
	if (rounding->kind == ROUNDING_NVFP4) {
		scale *= e4m3_to_f32(f32_to_e4m3(amax / E2M1_MAX / scale));
		return scale == 0 ? 0 : e2m1_to_f32(f32_to_e2m1(row[col] / scale)) * scale;
	}
	if (rounding->kind == ROUNDING_E4M3_DYNAMIC)
		scale = amax / E4M3_MAX;
	return e4m3_to_f32(f32_to_e4m3(row[col] / scale)) * scale;
}

#define ROUNDED_COLS 139
#define ROUNDED_ROWS 64

static const struct rounding roundings[] = {
	{ ROUNDING_E4M3_STATIC, 0, 0.25f }, { ROUNDING_E4M3_STATIC, 0, 0.3f }, { ROUNDING_E4M3_DYNAMIC, ROUNDED_COLS },
	{ ROUNDING_E4M3_DYNAMIC, 128 },	    { ROUNDING_NVFP4, 16, 0.25f },     { ROUNDING_NVFP4, 16, 0.3f },
};

/* Short fractions make many ties. The rows range from all zeros to saturation. */
START_TEST(inputs_are_rounded_exactly)
{
	static float x[ROUNDED_ROWS][ROUNDED_COLS];
	struct probe probe = { ROUNDED_COLS, ROUNDED_COLS, .code = uint8_identity, .scale = no_scale,
			       .q = { CODING_UINT8, SCALE_F32, ROUNDED_COLS, false, 1, .rounding = roundings[_i] } };
	uint64_t random = 1;

	for (int row = 1; row < ROUNDED_ROWS; row++)
		for (int col = 0; col < ROUNDED_COLS; col++)
			x[row][col] = ldexpf((float)(random_next(&random) % 97) - 48, row - 50 - col % 3);

	float *y = run_probe(&probe, &x[0][0], ROUNDED_ROWS);

	for (uint32_t row = 0; row < ROUNDED_ROWS; row++) {
		for (uint32_t col = 0; col < ROUNDED_COLS; col++) {
			float want = rounded(&roundings[_i], x[row], ROUNDED_COLS, col),
			      got = y[row * ROUNDED_COLS + col];

			if (got != want)
				ck_abort_msg("row %u: %a was rounded to %a, not %a", row, x[row][col], got, want);
		}
	}
	free(y);
}
END_TEST

/* ---- Activations ---- */

static double activated(enum activation_kind kind, double x)
{
	if (kind == ACTIVATION_GELU)
		return x * erfc(-x / M_SQRT2) / 2;
	if (kind == ACTIVATION_GELU_TANH)
		return x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
	return x / (1 + exp(-x));
}

/* The ones that are approximated, from tiny inputs to those whose powers overflow. */
START_TEST(activations_hold_over_their_range)
{
	enum {
		N = 4000
	};
	static float x[N];
	struct probe probe = { 1, 1, .code = f32_identity, .activation = _i };

	for (int i = 0; i < N; i++)
		x[i] = (i < N / 2 ? (float)i / 100 : powf(1.06f, (float)i - 0.75f * N)) * (i % 2 ? -1.0f : 1.0f);

	float *y = run_probe(&probe, x, N);

	for (int i = 0; i < N; i++)
		if (!(fabs(y[i] - activated(_i, x[i])) <= 5e-7 * fabsf(x[i])))
			ck_abort_msg("%g gave %.9g, not %.9g", x[i], y[i], activated(_i, x[i]));
	free(y);
}
END_TEST

void add_cpu_exact_tests(TCase *tests)
{
	tcase_add_loop_test(tests, every_16_bit_weight_is_decoded, 0, 2);
	tcase_add_loop_test(tests, every_code_and_scale_is_decoded, 0, ARRAY_SIZE(codings));
	tcase_add_loop_test(tests, inputs_are_rounded_exactly, 0, ARRAY_SIZE(roundings));
	tcase_add_loop_test(tests, activations_hold_over_their_range, ACTIVATION_GELU, ACTIVATION_SILU + 1);
}
