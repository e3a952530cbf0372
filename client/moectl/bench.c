/* A load generator. Each client is a process that walks the model's layers, and does not coordinate with the others. */
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "client/moectl/session.h"
#include "common/dtype.h"
#include "common/util.h"

/* Latencies are counted in buckets that are 0.5% apart, from 1 ns to hours. */
#define BUCKETS_PER_OCTAVE 128
#define N_BUCKETS (45 * BUCKETS_PER_OCTAVE)

/* A request's tokens are a window at a random offset into random values, so that making them costs nothing. */
#define WINDOW_STEP 8 /* values; keeps the rows aligned to 16 bytes */
#define N_WINDOWS (1u << 18)

static long n_clients = 4, n_tokens = 1, think_us, buffers, priority;
static double seconds = 5;

/* What a client leaves for the parent, in shared memory. */
struct score {
	struct error error;
	uint64_t first_ns, last_ns;
	uint64_t requests, longest_ns;
	double batch_shares; /* a batch of n clients counts 1/n for each, so these add up to the batches */
	uint64_t latencies[N_BUCKETS];
};

struct walker {
	struct session session;
	struct moe_buffer *x, *y;
	struct moe_buffer *token_ids; /* NULL unless a layer is hash-routed */
	unsigned short random[3];
};

static int make_token_ids(struct walker *walker, enum moe_buffer_kind kind, uint32_t vocabulary, struct error *err)
{
	size_t n = (size_t)n_tokens + N_WINDOWS;

	int32_t *ids = malloc(n * sizeof *ids);
	if (!ids)
		return error_no_memory(err);
	for (size_t i = 0; i < n; i++)
		ids[i] = (int32_t)(nrand48(walker->random) % vocabulary);

	int r = moe_buffer_create(walker->session.client, kind, n * sizeof *ids, &walker->token_ids, MOE_ERROR(err));
	if (r == 0)
		r = moe_buffer_write(walker->token_ids, 0, ids, n * sizeof *ids, MOE_ERROR(err));
	free(ids);
	return r;
}

static int make_buffers(struct walker *walker, enum moe_buffer_kind kind, struct error *err)
{
	const struct moe_model_info *info = moe_model_describe(walker->session.model);
	uint32_t hidden = 0, vocabulary = 0;

	for (uint32_t i = 0; i < info->n_layers; i++) {
		const struct moe_layer_info *layer = moe_model_layer(walker->session.model, info->layer_numbers[i]);

		hidden = MAX(hidden, layer->hidden);
		vocabulary = MAX(vocabulary, layer->vocabulary);
	}

	size_t window = (size_t)n_tokens * hidden, n = window + (size_t)N_WINDOWS * WINDOW_STEP;
	int r = moe_buffer_create(walker->session.client, kind, n * sizeof(uint16_t), &walker->x, MOE_ERROR(err));
	if (r == 0)
		r = moe_buffer_create(walker->session.client, kind, window * sizeof(uint16_t), &walker->y,
				      MOE_ERROR(err));
	if (r == 0 && vocabulary)
		r = make_token_ids(walker, kind, vocabulary, err);
	if (r < 0)
		return r;

	uint16_t *values = malloc(n * sizeof *values);
	if (!values)
		return error_no_memory(err);
	for (size_t i = 0; i < n; i++) /* uniform, with unit variance */
		values[i] = f32_to_bf16((float)((erand48(walker->random) - 0.5) * sqrt(12)));
	r = moe_buffer_write(walker->x, 0, values, n * sizeof *values, MOE_ERROR(err));
	free(values);
	return r;
}

static int step(struct walker *walker, uint32_t layer, struct score *score, struct error *err)
{
	uint64_t window = (uint64_t)nrand48(walker->random) % N_WINDOWS;
	const struct moe_call call = {
		.size = sizeof call,
		.op = MOE_OP_LAYER,
		.model = walker->session.model,
		.layer = layer,
		.rows = (uint32_t)n_tokens,
		.flags = MOE_CALL_BLOCKING,
		.x = { .buffer = walker->x, .offset = window * WINDOW_STEP * sizeof(uint16_t), .dtype = MOE_BF16 },
		.y = { .buffer = walker->y, .dtype = MOE_BF16 },
		.token_ids = { .buffer = walker->token_ids, .offset = window * sizeof(int32_t), .dtype = MOE_I32 },
		.priority = (int32_t)priority,
	};
	struct moe_request *request = NULL;
	uint64_t start = now_ns();

	int r = moe_request_create(walker->session.client, &call, &request, MOE_ERROR(err));
	if (r == 0)
		r = moe_submit(request, MOE_ERROR(err));
	if (r == 0)
		r = moe_wait(request, MOE_FOREVER, MOE_ERROR(err));
	if (r == 0) {
		score->last_ns = now_ns();
		score->requests++;
		score->longest_ns = MAX(score->longest_ns, score->last_ns - start);
		score->batch_shares += 1.0 / moe_request_result(request)->batch_clients;

		size_t bucket = (size_t)(log2((double)(score->last_ns - start + 1)) * BUCKETS_PER_OCTAVE);
		score->latencies[MIN(bucket, N_BUCKETS - 1)]++;
	}
	moe_request_free(request);
	return r;
}

static int walk(struct walker *walker, struct score *score, struct error *err)
{
	const struct moe_model_info *info = moe_model_describe(walker->session.model);
	size_t position = (size_t)nrand48(walker->random);
	int r;

	score->first_ns = now_ns();
	do {
		r = step(walker, info->layer_numbers[position++ % info->n_layers], score, err);
		if (think_us)
			usleep((useconds_t)think_us);
	} while (r == 0 && (double)(now_ns() - score->first_ns) < seconds * NS_PER_S);
	return r;
}

/* Every process holds both ends of the pipe. A read ends when the last has closed its writing end, or died. */
static void wait_for_the_others(const int barrier[2])
{
	char byte;

	close(barrier[1]);
	while (read(barrier[0], &byte, 1) < 0 && errno == EINTR)
		continue;
	close(barrier[0]);
}

static int be_client(const struct globals *globals, enum moe_buffer_kind kind, const int barrier[2],
		     struct score *score)
{
	uint64_t seed = now_ns();
	struct walker walker = { .random = { (unsigned short)seed, (unsigned short)getpid(),
					     (unsigned short)(seed >> 16) } };

	prctl(PR_SET_PDEATHSIG, SIGKILL);
	prctl(PR_SET_TIMERSLACK, 1); /* or each pause would be 50 us too long */

	int r = session_open(&walker.session, globals, &score->error);
	if (r < 0)
		return r;
	r = make_buffers(&walker, kind, &score->error);
	wait_for_the_others(barrier);
	if (r == 0)
		r = walk(&walker, score, &score->error);
	moe_disconnect(walker.session.client);
	return r;
}

/* This process never connects, so the children inherit neither a connection nor CUDA. */
static int run_clients(const struct globals *globals, enum moe_buffer_kind kind, struct score *scores,
		       struct error *err)
{
	int barrier[2], status, r = 0;

	if (pipe(barrier) < 0)
		return error_errno(err, "cannot make a pipe");
	for (long i = 0; i < n_clients && r == 0; i++) {
		pid_t pid = fork();

		if (pid == 0)
			_exit(be_client(globals, kind, barrier, &scores[i]) < 0);
		if (pid < 0)
			r = error_errno(err, "cannot start client %ld", i + 1);
	}
	wait_for_the_others(barrier);

	while (wait(&status) > 0)
		if (status != 0 && r == 0)
			r = error_set(err, -ECHILD, "a client ended with wait status %#x", status);
	for (long i = 0; i < n_clients; i++)
		if (scores[i].error.code)
			return error_set(err, scores[i].error.code, "%s", scores[i].error.message);
	return r;
}

static double percentile_us(const struct score *total, double fraction)
{
	uint64_t below = 0;
	size_t bucket = 0;

	while ((double)(below += total->latencies[bucket]) < fraction * (double)total->requests)
		bucket++;
	return exp2(((double)bucket + 0.5) / BUCKETS_PER_OCTAVE) / NS_PER_US;
}

static void add_score(struct score *total, const struct score *score)
{
	total->first_ns = MIN(total->first_ns, score->first_ns);
	total->last_ns = MAX(total->last_ns, score->last_ns);
	total->longest_ns = MAX(total->longest_ns, score->longest_ns);
	total->requests += score->requests;
	total->batch_shares += score->batch_shares;
	for (size_t i = 0; i < N_BUCKETS; i++)
		total->latencies[i] += score->latencies[i];
}

static void print_score(const struct score *total)
{
	double elapsed = (double)(total->last_ns - total->first_ns) / NS_PER_S;
	double rate = (double)total->requests * (double)n_tokens / elapsed;
	double merging = (double)total->requests / total->batch_shares;

	if (!as_json) {
		printf("load        %ld clients, %ld tokens a request, %" PRIu64 " requests in %.1f s\n", n_clients,
		       n_tokens, total->requests, elapsed);
		printf("throughput  %.0f token-layers/s\n", rate);
		printf("latency     %.0f us (p50), %.0f us (p99), %.0f us (longest)\n", percentile_us(total, 0.5),
		       percentile_us(total, 0.99), (double)total->longest_ns / NS_PER_US);
		printf("merging     %.2f clients a batch\n", merging);
		return;
	}

	json_object *root = json_object_new_object();
	json_add_count(root, "clients", (uint64_t)n_clients);
	json_add_count(root, "tokens", (uint64_t)n_tokens);
	json_add_count(root, "requests", total->requests);
	json_add_real(root, "seconds", elapsed);
	json_add_real(root, "tokens_per_second", rate);
	json_add_real(root, "clients_per_batch", merging);

	json_object *latency = json_add(root, "latency_us", json_object_new_object());
	json_add_real(latency, "p50", percentile_us(total, 0.5));
	json_add_real(latency, "p99", percentile_us(total, 0.99));
	json_add_real(latency, "max", (double)total->longest_ns / NS_PER_US);
	print_json(root);
}

static int run(const struct globals *globals, char **operands, struct error *err)
{
	size_t size = (size_t)n_clients * sizeof(struct score);
	struct score *scores = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (scores == MAP_FAILED)
		return error_no_memory(err);

	int r = run_clients(globals, MOE_BUFFER_HOST + buffers, scores, err);
	if (r == 0) {
		for (long i = 1; i < n_clients; i++)
			add_score(&scores[0], &scores[i]);
		print_score(&scores[0]);
	}
	munmap(scores, size);
	return r;
}

static const struct flag flags[] = {
	{ "clients", "N", "client processes (default 4)", .integer = &n_clients, .min = 1, .max = 1024 },
	{ "tokens", "T", "tokens in each request (default 1)", .integer = &n_tokens, .min = 1, .max = 1 << 24 },
	{ "seconds", "S", "how long to run (default 5)", .real = &seconds, .min = 0.001, .max = 1e6 },
	{ "think-us", "U", "each client's pause between layers (default 0)", .integer = &think_us, .max = 1e9 },
	{ "priority", "P", "-1, 0 (the default) or 1", .integer = &priority, .min = -1, .max = 1 },
	BUFFERS_FLAG(&buffers),
	{ "json", NULL, "print JSON", .on = &as_json },
	{ NULL },
};

const struct command bench_command = { "bench", NULL, "Measure throughput, latency and merging under load", flags,
				       run };
