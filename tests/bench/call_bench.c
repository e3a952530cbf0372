/* What a call costs beside its kernels: one token goes through a tiny layer by each path. See docs/performance.md. */
#include <stdio.h>

#include "common/util.h"
#include "tests/bench/paths.h"
#include "tests/bench/quantile.h"

#define REPEATS 100
#define SAMPLES (30 * (size_t)REPEATS)

static const char *const path_names[N_PATHS] = { "Direct", "Through the socket" };

static int compare_paths(struct paths *paths, unsigned pause_us, struct error *err)
{
	static double seconds[N_PATHS][SAMPLES];
	struct call_time time = { 0 };
	int r = 0;

	for (size_t first = 0; first < SAMPLES; first += REPEATS) {
		paths_draw(paths, 1);
		for (enum path path = 0; path < N_PATHS; path++)
			for (size_t i = first; i < first + REPEATS && r == 0; i++) {
				r = paths_run(paths, path, pause_us, &time, err);
				seconds[path][i] = time.added_seconds;
			}
	}
	for (enum path path = 0; path < N_PATHS && r == 0; path++)
		printf("| %s | %u µs | %.1f µs | %.1f µs |\n", path_names[path], pause_us,
		       median(seconds[path], SAMPLES) * 1e6, quantile(seconds[path], SAMPLES, 0.99) * 1e6);
	return r;
}

int main(void)
{
	struct paths paths;
	struct error err;

	puts("| Path | Pause between calls | Median | 99th percentile |\n|---|---|---|---|");

	int r = paths_open(&paths, (struct subject_options){ "tiny", "bf16", 1 }, &err);
	if (r == 0)
		r = compare_paths(&paths, 0, &err);
	if (r == 0)
		r = compare_paths(&paths, CLIENT_PAUSE_US, &err);
	subject_close(&paths.subject);
	if (r < 0)
		fprintf(stderr, "call_bench: %s\n", err.message);
	return r < 0;
}
