/* Runs a Check suite so that no test goes missing in silence. */
#pragma once

#include <check.h>
#include <stdio.h>
#include <stdlib.h>

/* Says that a test cannot run here. The line has pytest's form, and skips.py counts both. */
static inline void report_skipped(const char *test, const char *reason)
{
	printf("SKIPPED [1] %s: %s\n", test, reason);
	fflush(stdout);
}

/* Returns the program's exit status. A run that CK_RUN_CASE or the like leaves with no test fails. */
static inline int run_suite_as(Suite *suite, enum fork_status forking)
{
	SRunner *runner = srunner_create(suite);

	srunner_set_fork_status(runner, forking);
	srunner_run_all(runner, CK_ENV);

	const int run = srunner_ntests_run(runner), failed = srunner_ntests_failed(runner);

	srunner_free(runner);
	if (run == 0)
		fputs("No test was selected; check CK_RUN_SUITE, CK_RUN_CASE and the tags.\n", stderr);
	return run == 0 || failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

/* Each test gets a process of its own, unless CK_FORK=no. */
static inline int run_suite(Suite *suite)
{
	return run_suite_as(suite, CK_FORK_GETENV);
}
