#include <stdlib.h>

#include "common/transpose.h"
#include "tests/support/suite.h"

/* Both matrices end where their allocations do, for the sanitizer. */
static void check_shape(size_t size, size_t step, size_t rows, size_t cols)
{
	const size_t in_row = ((rows - 1) * step + 1) * size, in_pitch = in_row + 3 * size,
		     out_pitch = (cols + 1) * size;
	const size_t in_size = (cols - 1) * in_pitch + in_row, out_size = rows * out_pitch - size;
	unsigned char *in = malloc(in_size), *out = calloc(out_size, 1), *want = calloc(out_size, 1);

	for (size_t i = 0; i < in_size; i++)
		in[i] = 1 + i * 7 % 251;
	for (size_t row = 0; row < rows; row++)
		for (size_t col = 0; col < cols; col++)
			memcpy(want + row * out_pitch + col * size, in + col * in_pitch + row * step * size, size);
	transpose(out, out_pitch, in, in_pitch, step, rows, cols, size);
	ck_assert_msg(memcmp(out, want, out_size) == 0, "%zu by %zu of %zu bytes, step %zu", rows, cols, size, step);
	free(in);
	free(out);
	free(want);
}

START_TEST(every_element_lands_and_nothing_else_is_written)
{
	static const size_t lengths[] = { 1, 3, 4, 8, 15, 16, 17, 32, 67 }, n = sizeof lengths / sizeof *lengths;

	for (size_t i = 0; i < n * n; i++)
		check_shape(1U << _i % 3, 1 + _i / 3, lengths[i / n], lengths[i % n]);
}
END_TEST

/* The rows have a gap between them, and end where their allocation does. */
static unsigned char *make_rows(size_t rows, size_t size)
{
	const size_t total = rows * (size + 1) - 1;
	unsigned char *bytes = malloc(total);

	for (size_t i = 0; i < total; i++)
		bytes[i] = 1 + i * 7 % 251;
	return bytes;
}

static const size_t counts[] = { 1, 15, 64, 131 };

START_TEST(rows_are_interleaved)
{
	static const struct {
		size_t ways, size;
	} kinds[] = { { 1, 1 }, { 1, 2 }, { 1, 4 }, { 2, 1 }, { 2, 2 }, { 4, 1 } };
	const size_t ways = kinds[_i / 4].ways, size = kinds[_i / 4].size, n = counts[_i % 4], pitch = n * size + 1;
	unsigned char *in = make_rows(ways, n * size), *out = malloc(ways * n * size);

	interleave(out, in, pitch, ways, n, size);
	for (size_t i = 0; i < ways * n; i++)
		ck_assert_mem_eq(out + i * size, in + i % ways * pitch + i / ways * size, size);
	free(in);
	free(out);
}
END_TEST

START_TEST(words_are_split)
{
	const size_t n = counts[_i];
	unsigned char *in = make_rows(1, 4 * n), *out = make_rows(4, n);

	split_words(out, n + 1, in, n);
	for (size_t i = 0; i < 4 * n; i++)
		ck_assert_uint_eq(out[i % 4 * (n + 1) + i / 4], in[i]);
	free(in);
	free(out);
}
END_TEST

START_TEST(elements_are_picked)
{
	const size_t n = counts[_i % 4], size = 1U << _i / 4 % 3, step = 2 + _i / 12;
	unsigned char *in = make_rows(1, ((n - 1) * step + 1) * size), *out = malloc(n * size);

	pick_elements(out, in, step, n, size);
	for (size_t i = 0; i < n; i++)
		ck_assert_mem_eq(out + i * size, in + i * step * size, size);
	free(in);
	free(out);
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("transpose");
	TCase *tests = tcase_create("transpose");

	tcase_add_loop_test(tests, every_element_lands_and_nothing_else_is_written, 0, 6);
	tcase_add_loop_test(tests, rows_are_interleaved, 0, 24);
	tcase_add_loop_test(tests, words_are_split, 0, 4);
	tcase_add_loop_test(tests, elements_are_picked, 0, 24);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
