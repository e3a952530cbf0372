#include "common/budget.h"
#include "tests/support/suite.h"

#define WORK_NS NS_PER_MS

/* Works whenever the budget allows it, and returns how many pieces of work have begun by the end. */
static int work_until(struct budget *budget, uint64_t now, uint64_t end)
{
	int pieces = 0;

	for (; (now = MAX(now, budget_ready_ns(budget))) < end; now += WORK_NS, pieces++)
		budget_spend(budget, WORK_NS, now);
	return pieces;
}

/* Also in the first moments after the machine has booted. */
START_TEST(work_gets_its_share_and_one_burst_however_long_it_was_idle)
{
	struct budget budget = { 0.05, 10 * WORK_NS };

	for (uint64_t start = 0; start < 1000 * NS_PER_S; start += 100 * NS_PER_S) {
		ck_assert_int_eq(work_until(&budget, start, start + 10 * WORK_NS), 10);
		ck_assert_int_eq(work_until(&budget, start + 10 * WORK_NS, start + 10 * NS_PER_S), 500);
	}
}
END_TEST

int main(void)
{
	Suite *suite = suite_create("budget");
	TCase *tests = tcase_create("share");

	tcase_add_test(tests, work_gets_its_share_and_one_burst_however_long_it_was_idle);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
