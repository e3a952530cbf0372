/* End-to-end tests: e2e cpu|cuda [PLACEMENT]. CK_RUN_CASE selects one set. */
#include <stdio.h>

#include "tests/e2e/harness.h"

int main(int argc, char **argv)
{
	if (argc != 2 && argc != 3) {
		fputs("usage: e2e cpu|cuda [PLACEMENT]\n", stderr);
		return EXIT_FAILURE;
	}
	device = argv[1];
	placement = argv[2];

	Suite *suite = suite_create(device);
	add_operation_tests(suite);
	if (placement) /* for the rest it makes no difference */
		return run_suite(suite);
	add_isolation_tests(suite);
	add_ending_tests(suite);
	add_telemetry_tests(suite);
	add_change_tests(suite);
	add_upload_tests(suite);
	if (strcmp(device, "cpu") == 0) { /* these never reach a GPU */
		add_library_tests(suite);
		add_protocol_tests(suite);
		add_direct_tests(suite);
		add_lending_tests(suite);
		add_mailbox_tests(suite);
	}
#if HAVE_CUDA
	if (strcmp(device, "cuda") == 0)
		add_cuda_tests(suite);
#endif
	return run_suite(suite);
}
