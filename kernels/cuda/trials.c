/* Runs a real layer with each tactic, to see whether it is right and how fast. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/hash.h"
#include "common/util.h"
#include "kernels/cuda/batch.h"
#include "kernels/cuda/probe.h"
#include "kernels/cuda/self_check.h"
#include "kernels/noise.h"

/* The CPU works out this many rows, spread over the batch. */
#define SAMPLE_ROWS 16
#define TOLERANCE 1.5e-2

#define MAX_RUNS 101
#define NS_PER_RANGE (30 * NS_PER_MS)

struct bench {
	const struct layer_desc *desc;
	uint32_t rows, samples;
	size_t row_bytes;
	uint32_t *token_ids;

	float *expected; /* [samples][hidden] */
	int32_t expected_ids[SAMPLE_ROWS * LAYER_MAX_TOP_K];

	struct gpu gpu;
	struct checked checked;
	struct cuda_scratch scratch;
	struct cuda_layer layer;
	struct memory x, y, device_token_ids;
	float *first, *latest; /* [rows][hidden]: what a tactic gave at first, and just now */
};

static uint32_t sample_row(const struct bench *b, uint32_t sample)
{
	return (uint64_t)sample * (b->rows - 1) / MAX(b->samples - 1, 1);
}

static struct segment segment_of(const struct bench *b, uint32_t rows, uint64_t x, uint64_t y, uint64_t token_ids)
{
	return (struct segment){
		.op = OP_LAYER,
		.rows = rows,
		.top_k = b->desc->router.top_k,
		.x = { DTYPE_F32, x, b->row_bytes },
		.y = { DTYPE_F32, y, b->row_bytes },
		.token_ids = { b->desc->router.vocabulary ? DTYPE_I32 : DTYPE_NONE, token_ids, sizeof(int32_t) },
	};
}

/* ---- Setting up ---- */

/* The input is in b->first. */
static int run_on_cpu(struct bench *b, struct error *err)
{
	struct layer_desc desc = *b->desc;
	struct backend *cpu = NULL;
	struct context *context = NULL;
	struct backend_layer *layer = NULL;
	uint32_t token_ids[SAMPLE_ROWS];
	struct segment segment =
		segment_of(b, b->samples, (uintptr_t)b->expected, (uintptr_t)b->expected, (uintptr_t)token_ids);

	for (size_t i = 0; i < b->samples; i++) {
		memcpy(b->expected + i * b->desc->hidden, b->first + (size_t)sample_row(b, i) * b->desc->hidden,
		       b->row_bytes);
		token_ids[i] = b->token_ids[sample_row(b, i)];
	}

	desc.allow_integer_inputs = false;

	int r = cpu_backend_open(&(struct backend_options){ .max_rows = b->samples }, &cpu, err);
	if (r == 0)
		r = cpu->ops->open_context(cpu, &context, err);
	if (r == 0)
		r = backend_load(cpu, context, &desc, &layer, err);
	if (r == 0)
		r = context_run(context, layer, &segment, 1, err);
	if (r == 0)
		memcpy(b->expected_ids, segment.used_ids, sizeof(int32_t) * b->samples * segment.top_k);
	backend_unload(cpu, layer);
	backend_close(cpu, context);
	return r;
}

static int make_problem(struct bench *b, struct error *err)
{
	const uint32_t hidden = b->desc->hidden;

	b->token_ids = calloc(b->rows, sizeof *b->token_ids);
	b->expected = calloc(b->samples, b->row_bytes);
	b->first = calloc(b->rows, b->row_bytes);
	b->latest = calloc(b->rows, b->row_bytes);
	if (!b->token_ids || !b->expected || !b->first || !b->latest)
		return error_no_memory(err);
	for (uint32_t row = 0; row < b->rows; row++) {
		for (uint32_t i = 0; i < hidden; i++)
			b->first[(size_t)row * hidden + i] = noise_value(row, i);
		b->token_ids[row] = row % MAX(b->desc->router.vocabulary, 1);
	}
	return run_on_cpu(b, err);
}

static int to_device(const struct bench *b, struct memory *ret, const void *data, size_t bytes, struct error *err)
{
	int r = gpu_alloc(bytes, ret, err);

	if (r == 0)
		r = CUDA_CALL(err, MemcpyHtoDAsync, ret->address, data, bytes, b->gpu.streams.main);
	return gpu_drain(&b->gpu, r, err);
}

static int bench_open(struct bench *b, const struct trial_order *order, struct error *err)
{
	int r = gpu_open(&b->gpu, order->ordinal, err);

	if (r == 0)
		r = cuda_layer_load(&b->layer, &b->gpu, &b->scratch, b->desc, b->rows, err);
	if (r == 0 && b->layer.weights.shape.kind != order->kind)
		r = error_set(err, -ESTALE, "the checkpoint has changed since it was opened");
	if (r == 0)
		r = make_problem(b, err);
	if (r == 0)
		r = to_device(b, &b->x, b->first, b->rows * b->row_bytes, err);
	if (r == 0)
		r = to_device(b, &b->device_token_ids, b->token_ids, b->rows * sizeof *b->token_ids, err);
	return r < 0 ? r : gpu_alloc(b->rows * b->row_bytes, &b->y, err);
}

static void bench_close(struct bench *b)
{
	gpu_free(&b->y);
	gpu_free(&b->device_token_ids);
	gpu_free(&b->x);
	cuda_layer_free(&b->layer, &b->scratch);
	gpu_close(&b->gpu);
	free(b->latest);
	free(b->first);
	free(b->expected);
	free(b->token_ids);
}

/* ---- One tactic ---- */

/* So that no earlier result can pass for a new one. */
static int spoil(const struct bench *b, struct error *err)
{
	int r = CUDA_CALL(err, MemsetD8Async, b->scratch.device.address, 0xff, b->scratch.device.size,
			  b->gpu.streams.main);

	if (r == 0)
		r = cuda_scratch_clear(&b->scratch, b->gpu.streams.main, err);
	return r < 0 ? r : CUDA_CALL(err, MemsetD8Async, b->y.address, 0xff, b->y.size, b->gpu.streams.main);
}

static int run_rows(const struct bench *b, struct segment *ret, uint32_t first, uint32_t rows, const struct plan *plan,
		    struct error *err)
{
	const uint64_t skipped = first * b->row_bytes;

	*ret = segment_of(b, rows, b->x.address + skipped, b->y.address + skipped,
			  b->device_token_ids.address + first * sizeof *b->token_ids);
	return cuda_batch_run(&b->gpu, &b->scratch, &b->layer, ret, 1, plan, err);
}

static int fetch(const struct bench *b, float *to, uint32_t rows, struct error *err)
{
	return gpu_drain(&b->gpu,
			 CUDA_CALL(err, MemcpyDtoHAsync, to, b->y.address, rows * b->row_bytes, b->gpu.streams.main),
			 err);
}

/* A near tie may route a row otherwise than on the CPU, but not most of them. */
static int compare_with_cpu(const struct bench *b, const int32_t *ids, struct error *err)
{
	const size_t hidden = b->desc->hidden, top_k = b->desc->router.top_k;
	double difference = 0, size = 0;
	uint32_t compared = 0;

	for (uint32_t sample = 0; sample < b->samples; sample++) {
		const float *actual = b->first + sample_row(b, sample) * hidden,
			    *expected = b->expected + sample * hidden;

		if (memcmp(ids + sample_row(b, sample) * top_k, b->expected_ids + sample * top_k,
			   top_k * sizeof *ids) != 0)
			continue;
		compared++;
		for (size_t i = 0; i < hidden; i++) {
			difference += pow((double)actual[i] - expected[i], 2);
			size += pow(expected[i], 2);
		}
	}
	if (2 * compared <= b->samples)
		return error_set(err, -EIO, "only %u of %u rows chose the CPU's experts", compared, b->samples);
	if (!(difference <= TOLERANCE * TOLERANCE * size))
		return error_set(err, -EIO, "the output differs from the CPU's by %.2g", sqrt(difference / size));
	return 0;
}

static int require_first_bits(const struct bench *b, uint32_t rows, struct error *err)
{
	int r = fetch(b, b->latest, rows, err);

	if (r == 0 && memcmp((void *)b->latest, (void *)b->first, rows * b->row_bytes) != 0)
		return error_set(err, -EIO, "the same rows gave other bits");
	return r;
}

/* The whole batch on every tile: the first is held against the CPU, and the others against the first. */
static int check_tiles(struct bench *b, enum tactic tactic, struct error *err)
{
	const struct shape *shape = &b->layer.weights.shape;
	const enum gemm_tile routed = plan_last_tile(tactic, shape->routed_layouts);
	const enum gemm_tile dense = plan_last_tile(tactic, shape->dense_layouts);
	struct segment segment;
	int r = 0;

	for (enum gemm_tile tile = 0; r == 0 && tile <= MAX(routed, shape->dense_layouts ? dense : 0); tile++) {
		const struct plan plan = { tile > 0, MIN(tile, routed), MIN(tile, dense), tactic };

		r = spoil(b, err);
		if (r == 0)
			r = run_rows(b, &segment, 0, b->rows, &plan, err);
		if (r == 0)
			r = tile ? require_first_bits(b, b->rows, err) : fetch(b, b->first, b->rows, err);
		if (r == 0 && tile == 0)
			r = compare_with_cpu(b, segment.used_ids, err);
		if (r < 0)
			error_prefix(err, "on tiles of %u tokens", plan_tile_tokens(tile));
	}
	return r;
}

static int compare_times(const void *a, const void *b)
{
	return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* Each call takes the next rows, so that it does not find its experts in L2. The median counts: the quickest call would
 * be the one that shared most of them with the call before. */
static int time_rows(const struct bench *b, uint32_t rows, float *ret_us, struct error *err)
{
	const uint64_t deadline = now_ns() + NS_PER_RANGE;
	const uint32_t windows = b->rows / rows;
	uint64_t ns[MAX_RUNS] = { 0 };
	struct segment segment;
	uint32_t runs = 0;

	int r = gpu_drain(&b->gpu, spoil(b, err), err);
	for (; r == 0 && runs < MAX_RUNS && (runs == 0 || now_ns() < deadline); runs++) {
		const uint64_t start = now_ns();

		r = run_rows(b, &segment, runs % windows * rows, rows, NULL, err);
		ns[runs] = now_ns() - start;
	}
	qsort(ns, runs, sizeof *ns, compare_times);
	if (r == 0) {
		const uint64_t median = ns[(runs - 1) / 2];

		*ret_us = (float)median / NS_PER_US;
		r = require_first_bits(b, MIN(runs, windows) * rows, err);
	}
	if (r < 0)
		error_prefix(err, "in a batch of %u", rows);
	return r;
}

static int try_tactic(struct bench *b, enum tactic tactic, uint32_t max_rows, struct trial *trial, struct error *err)
{
	int r = gpu_load_tactic(&b->gpu, tactic, err);
	if (r == 0)
		r = cuda_self_check(&b->checked, &b->gpu, &b->layer.weights.shape, b->desc->router.score, tactic, err);
	if (r == 0)
		r = check_tiles(b, tactic, err);
	cuda_layer_use(&b->layer, tactic_everywhere(tactic));
	for (uint32_t range = 0; r == 0 && range <= tactic_range_of(max_rows); range++)
		r = time_rows(b, tactic_range_tokens(range, max_rows), &trial->us[range], err);
	trial->bits = hash_add(HASH_START, b->first, b->rows * b->row_bytes);
	return r;
}

int cuda_trials_run(const struct trial_order *order, const struct layer_desc *desc, trial_report *report, void *context,
		    struct error *err)
{
	const uint32_t rows = tactic_range_tokens(tactic_range_of(order->max_rows), order->max_rows);
	struct bench b = { desc, rows, MIN(rows, SAMPLE_ROWS), sizeof(float) * desc->hidden };
	bool passed = true;

	int r = bench_open(&b, order, err);
	for (enum tactic tactic = 0; r == 0 && passed && tactic < TACTIC_COUNT; tactic++) {
		struct trial trial = { VERDICT_UNTRIED };

		if (!(order->tactics >> tactic & 1))
			continue;
		report(context, tactic, &trial);
		r = try_tactic(&b, tactic, order->max_rows, &trial, err);
		if (r == -ENOMEM) /* which says nothing of the tactic */
			break;
		passed = r == 0;
		trial.verdict = passed ? VERDICT_PASSED : r == -ENOTRECOVERABLE ? VERDICT_FAULTED : VERDICT_WRONG;
		snprintf(trial.reason, sizeof trial.reason, "%.255s", passed ? "" : err->message);
		report(context, tactic, &trial);
		r = 0;
	}
	bench_close(&b);
	return r;
}
