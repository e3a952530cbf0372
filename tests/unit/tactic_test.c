/* Which tactics serve, given their trials. */
#include "kernels/tactic.h"
#include "tests/support/suite.h"

#define SYNC TACTIC_MMA_SYNC
#define PDL TACTIC_MMA_PDL
#define WGMMA TACTIC_WGMMA
#define FUSED TACTIC_FUSED
#define ANY TACTIC_COUNT

static const struct {
	struct trial trials[TACTIC_COUNT];
	enum tactic in_use, expected[3];
} cases[] = {
	/* The fastest in each range, but a tie within the noise is no win. */
	{ { { VERDICT_PASSED, { 50, 200, 900 } },
	    { VERDICT_PASSED, { 40, 199, 899 } },
	    { VERDICT_PASSED, { 45, 198, 500 } } },
	  ANY,
	  { PDL, SYNC, WGMMA } },
	/* Speed does not make up for a verdict. */
	{ { { VERDICT_PASSED, { 50, 200, 900 } },
	    { VERDICT_WRONG, { 1, 1, 1 } },
	    { VERDICT_FAULTED, { 1, 1, 1 } },
	    { VERDICT_HUNG, { 1, 1, 1 } } },
	  ANY,
	  { SYNC, SYNC, SYNC } },
	/* Other bits are all or nothing. */
	{ { { VERDICT_PASSED, { 50, 200, 900 } },
	    { VERDICT_PASSED, { 40, 200, 900 } },
	    { VERDICT_PASSED, { 60, 200, 300 }, 7 },
	    { VERDICT_PASSED, { 55, 210, 310 }, 7 } },
	  ANY,
	  { FUSED, WGMMA, WGMMA } },
	{ { { VERDICT_PASSED, { 50, 200, 900 } }, [WGMMA] = { VERDICT_PASSED, { 100, 200, 700 }, 7 } },
	  ANY,
	  { SYNC, SYNC, SYNC } },
	/* A layer in service keeps its bits, unless they have proved wrong. */
	{ { { VERDICT_PASSED, { 50, 200, 900 } },
	    { VERDICT_PASSED, { 40, 200, 900 } },
	    { VERDICT_PASSED, { 9, 9, 9 }, 7 } },
	  SYNC,
	  { PDL, SYNC, SYNC } },
	{ { { VERDICT_PASSED, { 9, 9, 9 } }, [WGMMA] = { VERDICT_PASSED, { 50, 200, 900 }, 7 } },
	  WGMMA,
	  { WGMMA, WGMMA, WGMMA } },
	{ { { VERDICT_PASSED, { 50, 200, 900 } }, [WGMMA] = { VERDICT_WRONG, { 9, 9, 9 }, 7 } },
	  WGMMA,
	  { SYNC, SYNC, SYNC } },
};

START_TEST(the_fastest_with_the_same_bits_serve)
{
	const struct tactic_choice choice = tactics_choose(cases[_i].trials, cases[_i].in_use);

	for (uint32_t range = 0; range < TACTIC_RANGES; range++)
		ck_assert_int_eq(choice.of_range[range], cases[_i].expected[range < 3 ? range : 2]);
}
END_TEST

START_TEST(each_range_that_a_batch_can_reach_is_timed_within_itself)
{
	for (uint32_t max_rows = 1; max_rows < 20000; max_rows++) {
		for (uint32_t range = 0; range < TACTIC_RANGES; range++) {
			const uint32_t tokens = tactic_range_tokens(range, max_rows);

			if (tokens > max_rows ||
			    (range > tactic_range_of(max_rows) ? tokens != 0 : tactic_range_of(tokens) != range))
				ck_abort_msg("range %u of %u rows is timed at %u", range, max_rows, tokens);
		}
	}
	ck_assert_uint_eq(tactic_range_of(2), 0);
	ck_assert_uint_eq(tactic_range_of(3), 1);
	ck_assert_uint_eq(tactic_range_of(4096), 5);
	ck_assert_uint_eq(tactic_range_of(UINT32_MAX), 6);
}
END_TEST

START_TEST(the_fused_tactic_must_be_asked_for)
{
	ck_assert_uint_eq(tactics_named("auto"), 1 << SYNC | 1 << PDL | 1 << WGMMA);
	ck_assert_uint_eq(tactics_named("all"), 1 << SYNC | 1 << PDL | 1 << WGMMA | 1 << FUSED);
	ck_assert_uint_eq(tactics_named("fused"), 1 << FUSED);
	ck_assert_uint_eq(tactics_named("fast"), 0);
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("tactics");
	TCase *tests = tcase_create("all");

	tcase_add_loop_test(tests, the_fastest_with_the_same_bits_serve, 0, sizeof cases / sizeof *cases);
	tcase_add_test(tests, each_range_that_a_batch_can_reach_is_timed_within_itself);
	tcase_add_test(tests, the_fused_tactic_must_be_asked_for);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
