/* How close a layer on the CPU comes to this machine's limits. See docs/performance.md.
 *
 * Arguments choose the cases whose shape or format they name. */
#include <stdbool.h>
#include <stdio.h>

#include "common/util.h"
#include "tests/bench/ceilings.h"
#include "tests/bench/paths.h"
#include "tests/bench/quantile.h"

#define ROUNDS 11
#define MAX_TOKENS 512
#define MAX_REPEATS 24

/* Calls go round the layers, which together are far larger than a cache. */
static const struct shape {
	const char *name;
	uint32_t layers;
	const char *formats[6];
} shapes[] = {
	{ "qwen3-30b", 2, { "BF16", "Q8_0", "Q6_K", "Q4_K", "Q4_0", "MXFP4" } },
	{ "gpt-oss-20b", 1, { "BF16", "Q8_0", "Q4_0", "MXFP4" } },
	{ "granite-1b", 24, { "BF16", "Q8_0", "Q6_K", "Q4_K", "Q4_0", "MXFP4" } },
};

static const struct workload {
	uint32_t tokens;
	uint32_t repeats;   /* in each round */
	bool is_arithmetic; /* It is held against the FMA rate, and so is run in BF16 alone. */
} workloads[] = { { 1, MAX_REPEATS }, { 8, 6 }, { MAX_TOKENS, 1, true } };

struct rates {
	double bytes, flop;
};

/* Each is the shortest time that the machine allows, over the time that a call took. */
struct shares {
	size_t count;
	double values[ROUNDS * MAX_REPEATS];
};

static double floor_seconds(const struct paths *paths, const struct workload *workload, struct rates rates)
{
	const struct moe_layer_info *layer = paths->subject.layer;

	if (workload->is_arithmetic)
		return 2 * 3.0 * layer->hidden * layer->width * layer->top_k * workload->tokens / rates.flop;
	return (double)layer->weight_bytes / layer->experts * paths->live_experts / rates.bytes;
}

static int sample(struct paths *paths, enum path path, const struct workload *workload, struct rates rates,
		  struct shares *shares, struct error *err)
{
	struct call_time time;
	int r = 0;

	for (uint32_t i = 0; r == 0 && i < workload->repeats; i++) {
		paths_draw(paths, workload->tokens);
		r = paths_run(paths, path, CLIENT_PAUSE_US, &time, err);
		shares->values[shares->count++] = floor_seconds(paths, workload, rates) / time.seconds;
	}
	return r;
}

static int measure(struct paths *paths, struct ceilings *ceilings, const char *shape, struct error *err)
{
	const char *format = paths->subject.layer->format;
	const size_t n_workloads = ARRAY_SIZE(workloads) - (strcmp(format, "BF16") != 0);
	struct shares shares[ARRAY_SIZE(workloads)][N_PATHS] = { 0 };
	double bandwidths[ROUNDS];
	int r = 0;

	for (size_t round = 0; round < ROUNDS && r == 0; round++) {
		struct rates rates = { .flop = ceilings_flop_rate(ceilings) };

		bandwidths[round] = rates.bytes = ceilings_read_rate(ceilings); /* This also empties the caches. */
		for (size_t i = 0; i < n_workloads; i++)
			for (enum path path = 0; path < N_PATHS && r == 0; path++)
				r = sample(paths, path, &workloads[i], rates, &shares[i][path], err);
	}
	if (r < 0)
		return r;

	printf("| %s | %s | %.0f |", shape, format, median(bandwidths, ROUNDS) / 1e9);
	for (size_t i = 0; i < n_workloads; i++)
		printf(" %.0f%%, %.0f%% |", 100 * median(shares[i][PATH_DIRECT].values, shares[i]->count),
		       100 * median(shares[i][PATH_SOCKET].values, shares[i]->count));
	puts(n_workloads < ARRAY_SIZE(workloads) ? " |" : "");
	fflush(stdout);
	return 0;
}

static int run_case(struct ceilings *ceilings, const struct shape *shape, const char *format, struct error *err)
{
	const struct subject_options options = { shape->name, format, MAX_TOKENS, 0, "quantized", shape->layers };
	struct paths paths;

	int r = paths_open(&paths, options, err);
	if (r == 0)
		r = measure(&paths, ceilings, shape->name, err);
	subject_close(&paths.subject);
	return r;
}

static bool is_chosen(char *const *words, const char *shape, const char *format)
{
	while (*words && (strcmp(*words, shape) == 0 || strcmp(*words, format) == 0))
		words++;
	return !*words;
}

int main(int argc, char **argv)
{
	struct ceilings *ceilings = NULL;
	struct error err;

	puts("| Shape | Weights | GB/s that can be read | 1 token | 8 tokens | 512 tokens "
	     "|\n|---|---|---|---|---|---|");

	int r = ceilings_create(&ceilings, &err);
	for (const struct shape *shape = shapes; shape < shapes + ARRAY_SIZE(shapes); shape++)
		for (size_t i = 0; r == 0 && i < ARRAY_SIZE(shape->formats) && shape->formats[i]; i++)
			if (is_chosen(argv + 1, shape->name, shape->formats[i]))
				r = run_case(ceilings, shape, shape->formats[i], &err);
	ceilings_destroy(ceilings);
	if (r < 0)
		fprintf(stderr, "cpu_bench: %s\n", err.message);
	return r < 0;
}
