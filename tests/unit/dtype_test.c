#include <math.h>

#include "common/dtype.h"
#include "tests/support/e2m1.h"
#include "tests/support/suite.h"

static const struct format {
	float (*widen)(uint16_t);
	uint16_t (*round)(float);
	int fraction_bits, bias;
	uint16_t infinity;
} formats[] = {
	{ bf16_to_f32, f32_to_bf16, 7, 127, 0x7f80 },
	{ f16_to_f32, f32_to_f16, 10, 15, 0x7c00 },
};

/* Reads infinity as the next power of two, which is how rounding treats it. */
static double decode(const struct format *format, int code)
{
	int exponent = code >> format->fraction_bits, one = 1 << format->fraction_bits;

	return ldexp(code % one + (exponent ? one : 0),
		     (exponent ? exponent : 1) - format->bias - format->fraction_bits);
}

START_TEST(every_value_widens_exactly_and_every_tie_goes_to_even)
{
	const struct format *format = &formats[_i];
	int wrong = 0;

	for (int code = 0; code < format->infinity; code++) {
		float value = (float)decode(format, code);
		float tie = (float)((decode(format, code) + decode(format, code + 1)) / 2);

		wrong += format->widen(code) != value || format->widen(code | 0x8000) != -value;
		wrong += format->round(value) != code || format->round(-value) != (code | 0x8000);
		wrong += format->round(nextafterf(tie, 0)) != code;
		wrong += format->round(tie) != code + code % 2;
		wrong += format->round(nextafterf(tie, INFINITY)) != code + 1;
	}
	ck_assert_int_eq(wrong, 0);
}
END_TEST

START_TEST(infinity_and_nan_survive)
{
	const struct format *format = &formats[_i];

	ck_assert_uint_eq(format->round(INFINITY), format->infinity);
	ck_assert(format->widen(format->infinity) == INFINITY);
	ck_assert(isnan(format->widen(format->round(f32_from_bits(0x7f800001)))));
	ck_assert(isnan(format->widen(format->round(f32_from_bits(0xffffffff)))));
}
END_TEST

static const struct small_format {
	struct format bits;
	float (*widen)(uint8_t);
	uint8_t (*round)(float);
	int largest, sign;
} small_formats[] = {
	{ { .fraction_bits = 3, .bias = 7 }, e4m3_to_f32, f32_to_e4m3, 0x7e, 0x80 },
	{ { .fraction_bits = 1, .bias = 1 }, e2m1_to_f32, f32_to_e2m1, 7, 8 },
};

START_TEST(small_formats_round_to_even_and_saturate)
{
	const struct small_format *format = &small_formats[_i];

	for (int code = 0; code <= format->largest; code++) {
		float value = (float)decode(&format->bits, code);
		float tie = (value + (float)decode(&format->bits, code + 1)) / 2;
		int next = code < format->largest ? code + 1 : code;

		ck_assert(format->widen(code) == value && format->widen(code | format->sign) == -value);
		ck_assert_int_eq(format->round(value), code);
		ck_assert_int_eq(format->round(-nextafterf(tie, 0)), code | format->sign);
		ck_assert_int_eq(format->round(tie), code % 2 ? next : code);
		ck_assert_int_eq(format->round(nextafterf(tie, INFINITY)), next);
	}
	ck_assert_int_eq(format->round(INFINITY), format->largest);
}
END_TEST

START_TEST(small_formats_have_their_special_values)
{
	ck_assert(isnan(e4m3_to_f32(f32_to_e4m3(NAN))) && isnan(e4m3_to_f32(0xff)));
	ck_assert_int_eq(f32_to_e2m1(NAN), 0);
	for (int code = 0; code < 255; code++)
		ck_assert(e8m0_to_f32(code) == ldexp(1, code - 127));
	ck_assert(isnan(e8m0_to_f32(255)));
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("dtype");
	TCase *tests = tcase_create("conversions");

	tcase_add_loop_test(tests, every_value_widens_exactly_and_every_tie_goes_to_even, 0, 2);
	tcase_add_loop_test(tests, infinity_and_nan_survive, 0, 2);
	tcase_add_loop_test(tests, small_formats_round_to_even_and_saturate, 0, 2);
	tcase_add_test(tests, small_formats_have_their_special_values);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
