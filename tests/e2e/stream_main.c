/* Stream-ordered calls: stream_calls cpu|cuda REPLAYS. The device is the daemon's, and the client is on the stand-in
 * driver. REPLAYS is how often the graph of 48 layers runs. CK_RUN_CASE selects one set. */
#include "tests/e2e/stream.h"

unsigned n_replays;

int main(int argc, char **argv)
{
	n_replays = argc == 3 ? (unsigned)strtoul(argv[2], NULL, 10) : 0;
	if (n_replays == 0) {
		fputs("usage: stream_calls cpu|cuda REPLAYS\n", stderr);
		return EXIT_FAILURE;
	}
	device = argv[1];

	Suite *suite = suite_create(device);
	add_replay_tests(suite);
	add_stream_failure_tests(suite);
	add_stream_library_tests(suite);
	if (strcmp(device, "cpu") != 0)
		add_direct_gpu_tests(suite);
	return run_suite(suite);
}
