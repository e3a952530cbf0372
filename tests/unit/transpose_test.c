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

int main(void)
{
	Suite *suite = suite_create("transpose");
	TCase *tests = tcase_create("transpose");

	tcase_add_loop_test(tests, every_element_lands_and_nothing_else_is_written, 0, 6);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
