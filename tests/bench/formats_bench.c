/* What quantized weights save on the CPU, and what adapters cost, each as a share of BF16's time in the same round. See
 * docs/performance.md. */
#include <stdbool.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common/util.h"
#include "tests/bench/quantile.h"
#include "tests/bench/subject.h"

#define SHAPE "qwen3-30b"
#define MAX_TOKENS 512
#define MAX_ROUNDS 301
#define ADAPTER_ROUNDS 101
#define ADAPTER_TARGET 1.3

static const struct {
	uint32_t tokens, rounds;
} workloads[] = { { 1, MAX_ROUNDS }, { 8, 41 }, { MAX_TOKENS, 7 } };

static const struct format {
	const char *name;
	double target; /* at one token; or 0 */
	bool quantized_activations;
} formats[] = {
	{ "fp8", 0.65 },  { "int8", 0.65 }, { "int4", 0.5 },	{ "awq", 0.5 },	     { "gptq-act-order", 0.5 },
	{ "mxfp4", 0.5 }, { "nvfp4", 0.5 }, { "fp8", 0, true }, { "w4a8", 0, true }, { "nvfp4", 0, true },
};

struct side {
	struct subject *subject;
	uint32_t n_ranges;
};

/* The median of second's time over first's. Each round has fresh tokens, so it finds its experts out of the cache. */
static int compare(struct side first, struct side second, uint32_t tokens, uint32_t rounds, double *ret,
		   struct error *err)
{
	const struct side sides[] = { first, second };
	double ratios[MAX_ROUNDS], seconds[2];

	for (uint32_t round = 0; round < rounds; round++) {
		for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
			sides[i].subject->n_ranges = sides[i].n_ranges;
			subject_draw_tokens(sides[i].subject, tokens);

			int r = subject_run(sides[i].subject, tokens, &seconds[i], err);
			if (r < 0)
				return r;
		}
		ratios[round] = seconds[1] / seconds[0];
	}
	*ret = median(ratios, rounds);
	return 0;
}

static double share_of_disk(const struct subject *subject)
{
	char path[sizeof subject->folder + 32];
	struct stat status = { 0 };

	snprintf(path, sizeof path, "%s/model.safetensors", subject->folder);
	stat(path, &status);
	return (double)subject->layer->weight_bytes / (double)status.st_size;
}

static int measure_format(struct subject *base, const struct format *format, struct error *err)
{
	const struct subject_options options = { SHAPE, format->name, MAX_TOKENS, 0,
						 format->quantized_activations ? "quantized" : "exact" };
	double ratios[ARRAY_SIZE(workloads)];
	struct subject subject;

	int r = subject_open(&subject, options, err);
	for (size_t i = 0; r == 0 && i < ARRAY_SIZE(workloads); i++)
		r = compare((struct side){ base }, (struct side){ &subject }, workloads[i].tokens, workloads[i].rounds,
			    &ratios[i], err);
	if (r == 0) {
		printf("%-15s %-11s %13.3f %8.2f %8.2f %10.2f", format->name, options.activations,
		       share_of_disk(&subject), ratios[0], ratios[1], ratios[2]);
		if (format->target)
			printf("  target %.2f  %s", format->target, ratios[0] <= format->target ? "met" : "MISSED");
		putchar('\n');
		fflush(stdout);
	}
	subject_close(&subject);
	return r;
}

static int measure(struct subject *base, struct error *err)
{
	double ratio;

	int r = compare((struct side){ base }, (struct side){ base, SUBJECT_MAX_ADAPTERS }, SUBJECT_MAX_ADAPTERS,
			ADAPTER_ROUNDS, &ratio, err);
	if (r < 0)
		return r;
	printf("Eight tokens with eight rank-16 adapters, over eight with none: %.2f  target %.2f  %s\n\n", ratio,
	       ADAPTER_TARGET, ratio <= ADAPTER_TARGET ? "met" : "MISSED");
	puts("format          activations memory / disk  1 token 8 tokens 512 tokens");
	for (size_t i = 0; r == 0 && i < ARRAY_SIZE(formats); i++)
		r = measure_format(base, &formats[i], err);
	return r;
}

int main(void)
{
	struct subject base;
	struct error err;

	int r = subject_open(&base, (struct subject_options){ SHAPE, "bf16", MAX_TOKENS, SUBJECT_MAX_ADAPTERS }, &err);
	if (r == 0)
		r = measure(&base, &err);
	subject_close(&base);
	if (r < 0)
		fprintf(stderr, "formats_bench: %s\n", err.message);
	return r < 0;
}
