/* What it costs to run a layer in another process on the same GPU.
 *
 * In a run of trips the GPU changes context twice in each. The same trip with the back end in this process is the
 * baseline, and every other way must give its bits. */
#include <stdio.h>
#include <stdlib.h>

#include "common/util.h"
#include "tests/bundle/trip.h"

#define ROW_FORMAT "%6s  %-11s  %-16s  %5s  %9s  %9s  %9s  %9s\n"

enum {
	MAX_TRIPS = 2000,
	MIN_TRIPS = 20,
	ROW_BUDGET_MS = 300,
	QUICK_TRIPS = 3
};

static const uint32_t token_counts[] = { 1, 8, 64, MAX_TOKENS };
enum {
	QUICK_TOKEN_COUNTS = 2
};

static const char *const prelude_names[] = { "nothing", "kernel, sync", "kernel, event" };

static const char *const buffer_names[] = {
	[MOE_BUFFER_HOST] = "host",
	[MOE_BUFFER_CUDA_IPC] = "cuda-ipc",
	[MOE_BUFFER_CUDA_VMM] = "cuda-vmm",
};

static struct trip_options options;
static double baseline_us;
static uint64_t trip_ns[MAX_TRIPS], layer_ns[MAX_TRIPS];

/* Starts from zeros, so that a request which overtook the client's kernel gives other bits. */
static int checked_trip(struct bench *b, const struct way *way)
{
	const size_t bytes = tensor_bytes(b, way->tokens);
	const CUdeviceptr y = way->memory + SLOTS * bytes;
	uint16_t *out = way->buffer ? b->got : b->expected;
	uint64_t unused;

	if (CUDA_CALL(&b->err, MemsetD8Async, way->memory, 0, (SLOTS + 1) * bytes, b->stream) < 0)
		return -1;
	for (size_t slot = 0; way->prelude == IDLE && slot < SLOTS; slot++)
		if (write_input(b, way, slot) < 0)
			return -1;
	if (CUDA_CALL(&b->err, StreamSynchronize, b->stream) < 0 || trip(b, way, 0, &unused) < 0)
		return -1;

	/* By way of the baseline's memory, since y may be on the host. */
	const struct probe_args fetch = { b->own, y, bytes / sizeof(uint32_t) };
	if (cuda_check(probe_launch(b->probe, fetch, b->stream), "the client's kernel", &b->err) < 0 ||
	    CUDA_CALL(&b->err, MemcpyDtoHAsync, out, b->own, bytes, b->stream) < 0 ||
	    CUDA_CALL(&b->err, StreamSynchronize, b->stream) < 0)
		return -1;
	if (memcmp(out, b->expected, bytes) != 0)
		return error_set(&b->err, -EIO, "the output differs from that of one process");
	return 0;
}

static int compare_times(const void *a, const void *b)
{
	const uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;

	return (x > y) - (x < y);
}

static double percentile_us(uint64_t *ns, size_t count, size_t percent)
{
	const size_t rank = DIV_ROUND_UP(count * percent, 100);

	qsort(ns, count, sizeof *ns, compare_times);
	return (double)ns[rank - 1] / NS_PER_US;
}

static int measure(struct bench *b, const struct way *way)
{
	const size_t most = options.quick ? QUICK_TRIPS : MAX_TRIPS;
	size_t n = 0;

	if (checked_trip(b, way) < 0)
		return -1;
	for (size_t slot = 0; !options.quick && slot < SLOTS; slot++) /* to warm up */
		if (trip(b, way, slot, layer_ns) < 0)
			return -1;
	for (uint64_t end = now_ns() + ROW_BUDGET_MS * NS_PER_MS; n < most && (n < MIN_TRIPS || now_ns() < end); n++) {
		uint64_t start = now_ns();
		if (trip(b, way, n % SLOTS, &layer_ns[n]) < 0)
			return -1;
		trip_ns[n] = now_ns() - start;
	}

	const double p50 = percentile_us(trip_ns, n, 50);
	if (!way->buffer)
		baseline_us = p50;
	printf("%6u  %-11s  %-16s  %5zu  %9.1f  %9.1f  %+9.1f  %9.1f\n", way->tokens, way->name,
	       prelude_names[way->prelude], n, p50, percentile_us(trip_ns, n, 99), p50 - baseline_us,
	       percentile_us(layer_ns, n, 50));
	return 0;
}

static int measure_requests(struct bench *b, struct way way)
{
	int r = way_make_requests(b, &way);

	if (r == 0)
		r = measure(b, &way);
	way_free_requests(&way);
	return r;
}

static int failed_row(const struct way *way, const char *message)
{
	printf("%6u  %-11s  %-16s  FAILED: %s\n", way->tokens, way->name, prelude_names[way->prelude], message);
	return 1;
}

/* Returns the number of failures: a kind of buffer that a machine refuses must not hide the others' times. */
static int measure_buffer(struct bench *b, uint32_t tokens, enum moe_buffer_kind kind)
{
	const size_t size = (SLOTS + 1) * tensor_bytes(b, tokens);
	struct way way = { .tokens = tokens, .name = buffer_names[kind] };
	struct moe_error err;
	int failures = 0;

	if (moe_buffer_create(b->client, kind, size, &way.buffer, &err) < 0)
		return failed_row(&way, err.message);
	void *data = moe_buffer_data(way.buffer);
	way.memory = (uintptr_t)data;
	if (kind == MOE_BUFFER_HOST &&
	    (CUDA_CALL(&b->err, MemHostRegister, data, size, CU_MEMHOSTREGISTER_DEVICEMAP) < 0 ||
	     CUDA_CALL(&b->err, MemHostGetDevicePointer, &way.memory, data, 0) < 0))
		failures += failed_row(&way, b->err.message);
	else
		for (way.prelude = 0; way.prelude < N_PRELUDES; way.prelude++)
			if (measure_requests(b, way) < 0)
				failures += failed_row(&way, b->err.message);

	if (kind == MOE_BUFFER_HOST)
		cu.MemHostUnregister(data);
	way.prelude = IDLE;
	if (moe_buffer_release(way.buffer, &err) < 0)
		failures += failed_row(&way, err.message);
	return failures;
}

static int measure_all(struct bench *b)
{
	int failures = 0;

	printf("%s: H %u, K %u\n", b->backend->description, b->hidden, b->top_k);
	printf("Microseconds a trip. \"extra\" is p50 less that of one process; \"layer\" is p50 inside the back "
	       "end.\n");
	printf(ROW_FORMAT, "tokens", "buffers", "client does", "trips", "p50", "p99", "extra", "layer");
	for (size_t i = 0; i < (options.quick ? QUICK_TOKEN_COUNTS : ARRAY_SIZE(token_counts)); i++) {
		if (measure(b, &(struct way){ token_counts[i], SYNCHRONISE, "one process", b->own }) < 0)
			return -1;
		for (enum moe_buffer_kind kind = MOE_BUFFER_HOST; kind <= MOE_BUFFER_CUDA_VMM; kind++)
			failures += measure_buffer(b, token_counts[i], kind);
	}
	return failures ? error_set(&b->err, -EIO, "%d rows failed", failures) : 0;
}

int main(int argc, char **argv)
{
	static struct bench b;
	struct test_daemon daemon;

	if (!trip_options_parse(argc, argv, &options))
		return EXIT_FAILURE;
	setlinebuf(stdout);

	/* The daemon comes first, because this process must not fork once it has used CUDA. */
	bool ok = start_daemon(&daemon, &options, &b.err) == 0;
	if (ok) {
		ok = bench_load(&b, &options, true) == 0 && bench_make_inputs(&b) == 0 &&
		     bench_connect(&b, daemon.socket) == 0 && measure_all(&b) == 0;
		bench_finish(&b);
		if (test_daemon_stop(&daemon) != 0 && ok)
			ok = error_set(&b.err, -ECHILD, "moed did not stop cleanly") == 0;
	}
	if (!ok)
		fprintf(stderr, "round_trip: %s\n", b.err.message);
	return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
