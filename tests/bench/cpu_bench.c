/* How close a layer on the CPU comes to this machine's limits, and what the socket adds. See docs/performance.md. */
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/checkpoint.h"
#include "common/util.h"
#include "kernels/backend.h"
#include "tests/bench/ceilings.h"
#include "tests/bench/quantile.h"
#include "tests/bench/subject.h"

#define ROUNDS 21
#define MAX_TOKENS 512
#define MAX_REPEATS 15

#define OVERHEAD_ROUNDS 50
#define OVERHEAD_REPEATS 100
#define OVERHEAD_SAMPLES (OVERHEAD_ROUNDS * OVERHEAD_REPEATS)
#define OVERHEAD_TARGET_US 60

static const struct workload {
	uint32_t tokens;
	uint32_t repeats; /* in each round */
	double target;	  /* share of the floor */
} workloads[] = { { 1, MAX_REPEATS, 0.85 }, { 8, 3, 0.85 }, { 64, 2, 0.7 }, { MAX_TOKENS, 1, 0.7 } };

struct rates {
	double bytes[ROUNDS], flop[ROUNDS];
};

struct samples {
	size_t count;
	double seconds[ROUNDS * MAX_REPEATS], floors[ROUNDS * MAX_REPEATS], shares[ROUNDS * MAX_REPEATS];
};

/* ---- A large layer against the floor ---- */

static double floor_seconds(const struct subject *subject, uint32_t tokens, double byte_rate, double flop_rate)
{
	const struct moe_layer_info *layer = subject->layer;
	double expert = 3.0 * layer->hidden * layer->width;
	double bytes = subject_live_experts(subject, tokens) * expert * sizeof(uint16_t);
	double flop = 2 * expert * tokens * layer->top_k;

	return MAX(bytes / byte_rate, flop / flop_rate);
}

static int sample_workload(struct subject *subject, const struct workload *workload, double byte_rate, double flop_rate,
			   struct samples *samples, struct error *err)
{
	for (uint32_t i = 0; i < workload->repeats; i++) {
		size_t n = samples->count++;

		subject_draw_tokens(subject, workload->tokens);

		int r = subject_run(subject, workload->tokens, &samples->seconds[n], err);
		if (r < 0)
			return r;
		samples->floors[n] = floor_seconds(subject, workload->tokens, byte_rate, flop_rate);
		samples->shares[n] = samples->floors[n] / samples->seconds[n];
	}
	return 0;
}

static void print_layer(const struct moe_layer_info *layer, struct rates *rates, struct samples *samples)
{
	printf("\nRead bandwidth: median %.1f GB/s, best %.1f\n", median(rates->bytes, ROUNDS) / 1e9,
	       quantile(rates->bytes, ROUNDS, 1) / 1e9);
	printf("F32 FMA rate:   median %.0f GFLOP/s, best %.0f\n", median(rates->flop, ROUNDS) / 1e9,
	       quantile(rates->flop, ROUNDS, 1) / 1e9);
	printf("\n%s layer (H %u, I %u, E %u, K %u) through the socket; medians of %d rounds\n", layer->format,
	       layer->hidden, layer->width, layer->experts, layer->top_k, ROUNDS);
	printf("%6s %9s %9s %9s %12s %7s\n", "tokens", "best ms", "time ms", "floor ms", "floor / time", "target");

	for (size_t i = 0; i < ARRAY_SIZE(workloads); i++) {
		struct samples *s = &samples[i];
		double share = median(s->shares, s->count);

		printf("%6u %9.2f %9.2f %9.2f %11.0f%% %6.0f%%  %s\n", workloads[i].tokens,
		       quantile(s->seconds, s->count, 0) * 1e3, median(s->seconds, s->count) * 1e3,
		       median(s->floors, s->count) * 1e3, share * 100, workloads[i].target * 100,
		       share >= workloads[i].target ? "met" : "MISSED");
	}
}

static int measure_layer(struct subject *subject, struct error *err)
{
	struct samples samples[ARRAY_SIZE(workloads)] = { 0 };
	struct ceilings *ceilings;
	struct rates rates;

	int r = ceilings_create(&ceilings, err);
	if (r < 0)
		return r;

	for (size_t round = 0; round < ROUNDS && r == 0; round++) {
		rates.flop[round] = ceilings_flop_rate(ceilings);
		rates.bytes[round] = ceilings_read_rate(ceilings); /* last, since it also empties the caches */
		for (size_t i = 0; i < ARRAY_SIZE(workloads) && r == 0; i++)
			r = sample_workload(subject, &workloads[i], rates.bytes[round], rates.flop[round], &samples[i],
					    err);
	}
	ceilings_destroy(ceilings);
	if (r == 0)
		print_layer(subject->layer, &rates, samples);
	return r;
}

/* ---- A tiny layer, through the socket and without it ---- */

static int load_directly(const struct subject *subject, struct backend *backend, struct context *context,
			 struct backend_layer **ret, struct error *err)
{
	struct checkpoint *checkpoint;
	struct checkpoint_layer *source;

	int r = checkpoint_open(subject->folder, &checkpoint, err);
	if (r < 0)
		return r;
	r = checkpoint_layer_open_as(checkpoint, subject->layer->number, LAYER_EXACT, &source, err);
	if (r == 0) {
		r = backend_load(backend, context, &source->desc, ret, err);
		checkpoint_layer_close(source);
	}
	checkpoint_close(checkpoint);
	return r;
}

static int run_directly(const struct subject *subject, struct context *context, const struct backend_layer *layer,
			double *ret_seconds, struct error *err)
{
	struct segment segment = {
		.op = OP_LAYER,
		.rows = 1,
		.top_k = subject->layer->top_k,
		.x = { DTYPE_BF16, (uintptr_t)subject->x },
		.y = { DTYPE_BF16, (uintptr_t)subject->y },
		.ids = { DTYPE_I32, (uintptr_t)subject->ids },
	};
	uint64_t start = now_ns();
	int r = context_run(context, layer, &segment, 1, err);

	*ret_seconds = (double)(now_ns() - start) / NS_PER_S;
	return r;
}

static int compare_paths(struct subject *subject, struct backend *backend, struct context *context,
			 const struct backend_layer *layer, struct error *err)
{
	static double direct[OVERHEAD_SAMPLES], served[OVERHEAD_SAMPLES];
	int r = 0;

	for (size_t first = 0; first < OVERHEAD_SAMPLES && r == 0; first += OVERHEAD_REPEATS) {
		subject_draw_tokens(subject, 1);
		for (size_t i = first; i < first + OVERHEAD_REPEATS && r == 0; i++)
			r = run_directly(subject, context, layer, &direct[i], err);
		for (size_t i = first; i < first + OVERHEAD_REPEATS && r == 0; i++)
			r = subject_run(subject, 1, &served[i], err);
	}
	if (r < 0)
		return r;

	double direct_us = median(direct, OVERHEAD_SAMPLES) * 1e6, served_us = median(served, OVERHEAD_SAMPLES) * 1e6;

	printf("\n%s\n\nOne token on a tiny layer; medians of %d\n", backend->description, OVERHEAD_SAMPLES);
	printf("Back end called directly: %6.1f us\n", direct_us);
	printf("Through the socket:       %6.1f us (99th percentile %.1f)\n", served_us,
	       quantile(served, OVERHEAD_SAMPLES, 0.99) * 1e6);
	printf("Overhead:                 %6.1f us (target %d)  %s\n\n", served_us - direct_us, OVERHEAD_TARGET_US,
	       served_us - direct_us < OVERHEAD_TARGET_US ? "met" : "MISSED");
	return 0;
}

static int measure_overhead(struct subject *subject, struct error *err)
{
	struct backend *backend;
	struct context *context = NULL;
	struct backend_layer *layer;

	int r = cpu_backend_open(&(struct backend_options){ .max_rows = 1 }, &backend, err);
	if (r < 0)
		return r;
	r = backend->ops->open_context(backend, &context, err);
	if (r == 0)
		r = load_directly(subject, backend, context, &layer, err);
	if (r == 0) {
		r = compare_paths(subject, backend, context, layer, err);
		backend_unload(backend, layer);
	}
	backend_close(backend, context);
	return r;
}

static int with_subject(const char *shape, int (*measure)(struct subject *subject, struct error *err),
			struct error *err)
{
	struct subject subject;

	int r = subject_open(&subject, (struct subject_options){ shape, "bf16", MAX_TOKENS }, err);
	if (r == 0)
		r = measure(&subject, err);
	subject_close(&subject);
	fflush(stdout);
	return r;
}

/* A missed target is reported, but is no failure: the machine may just be busy. */
int main(void)
{
	struct error err;

	if (with_subject("tiny", measure_overhead, &err) < 0 || with_subject("qwen3-30b", measure_layer, &err) < 0) {
		fprintf(stderr, "cpu_bench: %s\n", err.message);
		return EXIT_FAILURE;
	}
	return EXIT_SUCCESS;
}
