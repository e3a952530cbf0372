/* One suite for every back end:
 *
 *     backend_suite TACTIC|best|CPU_KERNELS [--large]
 *
 * --large runs, instead, the cases that need up to 10 GB of memory. CK_RUN_CASE=NAME selects one part. With
 * CK_FORK=no, all tests of a tactic share one CUDA context. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/kernels/fixture.h"
#include "tests/support/suite.h"

#define EXIT_USAGE 2
#define EXIT_SKIPPED 77
#define TIMEOUT_S 600

static bool processor_runs(const char *isa)
{
	struct backend *backend;
	struct error err;
	int r = cpu_backend_open(&(struct backend_options){ .max_rows = 1, .threads = 1, .isa = isa }, &backend, &err);

	if (r == 0)
		backend->ops->close(backend);
	else
		fprintf(stderr, "%s\n", err.message);
	return r != -ENOTSUP;
}

/* Each test opens back ends of its own. This one is never closed, so that the context outlives theirs. */
static void hold_context(void)
{
	static struct backend *holder;
	struct error err;

	if (!holder)
		assert_ok(cuda_backend_open(&(struct backend_options){ .max_rows = 1 }, &holder, &err));
}

static void add(Suite *suite, TCase *tests)
{
	tcase_set_timeout(tests, TIMEOUT_S);
	if (target.open == cuda_backend_open)
		tcase_add_checked_fixture(tests, hold_context, NULL);
	suite_add_tcase(suite, tests);
}

int main(int argc, char **argv)
{
	bool large = argc == 3 && strcmp(argv[2], "--large") == 0;

	if (argc != 2 && !large) {
		fprintf(stderr, "usage: %s TACTIC|best|avx512|avx2|neon|portable [--large]\n", argv[0]);
		return EXIT_USAGE;
	}
	if (__builtin_popcount(tactics_named(argv[1])) == 1)
		target = (struct target){ cuda_backend_open, argv[1], CUDA_TOLERANCE, CUDA_DOUBT };
	else if (strcmp(argv[1], "best") == 0)
		target = (struct target){ cpu_backend_open, NULL, CPU_TOLERANCE, CPU_DOUBT };
	else if (processor_runs(argv[1]))
		target = (struct target){ cpu_backend_open, argv[1], CPU_TOLERANCE, CPU_DOUBT };
	else
		return EXIT_SKIPPED;

	Suite *suite = suite_create(argv[1]);

	if (large) {
		add(suite, large_tests());
	} else {
		add(suite, accuracy_tests());
		add(suite, invariance_tests());
		add(suite, interface_tests());
		add(suite, limit_tests());
		add(suite, full_batch_tests(target.open == cpu_backend_open ? 30 : 6));
		add(suite, feature_tests());
		add(suite, fp8_tests());
		add(suite, health_tests());
		add(suite, quantized_tests());
		add(suite, gguf_tests());
		add(suite, rounding_tests());
		add(suite, adapter_tests());
		if (target.open == cpu_backend_open) {
			add(suite, cpu_tests());
			add(suite, cpu_tile_tests());
		}
	}
	return run_suite(suite);
}
