#pragma once

#include "tests/gpusim/emulator/emulator.h"
#include "tests/gpusim/emulator/random.h"
#include "tests/support/runner.h"

template <class T>
gpusim::Range range_of(const std::vector<T> &v)
{
	return { reinterpret_cast<uintptr_t>(v.data()), v.size() * sizeof(T) };
}

/* Returns the exit status. */
inline int run_tests(const char *name, TCase *tests)
{
	constexpr int TIMEOUT_S = 120;
	Suite *suite = suite_create(name);

	tcase_set_timeout(tests, TIMEOUT_S);
	suite_add_tcase(suite, tests);
	return run_suite(suite);
}
