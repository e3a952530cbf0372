/* usage: smoke TACTIC
 *
 * Runs the self-check of a tactic's BF16 kernels. It needs no daemon and shares no memory, so a failure is the
 * tactic's. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/cuda/self_check.h"

#define EXIT_USAGE 2

int main(int argc, char **argv)
{
	const unsigned tactics = argc == 2 ? tactics_named(argv[1]) : 0;
	const struct shape shape = { .compute = DTYPE_BF16 };
	struct checked checked = { 0 };
	struct gpu gpu = { 0 };
	struct error err;

	if (__builtin_popcount(tactics) != 1) {
		fputs("usage: smoke TACTIC\n", stderr);
		return EXIT_USAGE;
	}

	const enum tactic tactic = __builtin_ctz(tactics);
	int r = gpu_open(&gpu, 0, &err);
	if (r == 0)
		r = gpu_load_tactic(&gpu, tactic, &err);
	if (r == 0)
		r = cuda_self_check(&checked, &gpu, &shape, ROUTER_SOFTMAX, tactic, &err);
	puts(r < 0 ? err.message : "the BF16 kernels agree with the CPU");
	fflush(stdout);
	gpu_close(&gpu);
	return r < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
