/* Eight processes that share one daemon, against eight that each hold the layer and run it themselves. Either way, each
 * makes one trip after another, with a kernel of its own before every layer. Then one of them, and all of them,
 * replay a decode step. */
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/log.h"
#include "common/util.h"
#include "tests/bundle/decode_step.h"

#define PROCESSES 8
#define ROUND_MS 1500
#define STEP_ROUND_MS 500
#define STEP_LAYERS 48
#define QUICK_STEP_LAYERS 2

static const uint32_t token_counts[] = { 1, 16, 256 };
static const size_t client_counts[] = { 1, PROCESSES };
static const char *const step_names[N_STEP_KINDS] = { "one process", "stream-ordered", "direct" };

/* A process that has failed at a kind of step leaves zeros. */
struct step_result {
	double us[ARRAY_SIZE(client_counts)];
	uint64_t bits;
};

/* In memory that the processes share. */
struct tally {
	pthread_barrier_t barrier;
	double trips_per_second[ARRAY_SIZE(token_counts)][PROCESSES];
};

static struct trip_options options;
static struct step_result (*steps)[PROCESSES]; /* by kind, and shared too */

static size_t rounds(void)
{
	return options.quick ? 1 : ARRAY_SIZE(token_counts);
}

/* The first trip is not timed. */
static int run_round(struct bench *b, struct way *way, struct tally *tally, double *ret)
{
	uint64_t unused, trips = 0;

	int r = way->buffer ? way_make_requests(b, way) : 0;
	if (r == 0)
		r = trip(b, way, 0, &unused);
	if (r < 0)
		return r;
	pthread_barrier_wait(&tally->barrier);

	const uint64_t start = now_ns();
	do
		r = trip(b, way, trips++ % SLOTS, &unused);
	while (r == 0 && !options.quick && now_ns() - start < ROUND_MS * NS_PER_MS);
	*ret = (double)trips * NS_PER_S / (double)(now_ns() - start);
	way_free_requests(way);
	return r;
}

static int time_step(struct decode_step *step, double *ret_us)
{
	const uint64_t start = now_ns();
	uint64_t count = 0;
	int r;

	do
		r = decode_step_run(step);
	while (r == 0 && ++count && !options.quick && now_ns() - start < STEP_ROUND_MS * NS_PER_MS);
	*ret_us = (double)(now_ns() - start) / NS_PER_US / (double)count;
	return r;
}

/* A failure costs only this kind's figures, so the process still comes to every barrier. */
static void run_steps(struct bench *b, const struct way *way, enum step_kind kind, struct tally *tally, size_t process)
{
	struct decode_step step = { b, *way, options.quick ? QUICK_STEP_LAYERS : STEP_LAYERS };
	struct step_result result = { 0 };

	int r = decode_step_capture(&step, kind);
	if (r == 0)
		r = decode_step_run(&step);
	for (size_t i = 0; i < ARRAY_SIZE(client_counts); i++) {
		pthread_barrier_wait(&tally->barrier);
		if (r == 0 && process < client_counts[i])
			r = time_step(&step, &result.us[i]);
	}
	pthread_barrier_wait(&tally->barrier);
	if (r == 0 && decode_step_bits(&step, &result.bits) == 0)
		steps[kind][process] = result;
	else if (process == 0)
		log_error("%s steps FAILED: %s", step_names[kind], b->err.message);
	decode_step_close(&step);
}

static int take_part(struct bench *b, const char *socket, struct tally *tally, size_t process)
{
	struct way way = { .prelude = SYNCHRONISE };
	struct moe_error err;

	if (bench_load(b, &options, !socket) < 0 || bench_make_inputs(b) < 0 ||
	    (socket && bench_connect(b, socket) < 0))
		return -1;
	if (socket && moe_buffer_create(b->client, MOE_BUFFER_CUDA_IPC, (SLOTS + 1) * tensor_bytes(b, MAX_TOKENS),
					&way.buffer, &err) < 0)
		return error_set(&b->err, err.code, "%s", err.message);
	way.memory = socket ? (uintptr_t)moe_buffer_data(way.buffer) : b->own;
	for (size_t round = 0; round < rounds(); round++) {
		way.tokens = token_counts[round];
		if (run_round(b, &way, tally, &tally->trips_per_second[round][process]) < 0)
			return -1;
	}
	for (enum step_kind kind = 0; kind < N_STEP_KINDS; kind++)
		if ((kind == STEP_IN_ONE_PROCESS) == !socket)
			run_steps(b, &way, kind, tally, process);
	return 0;
}

static pid_t start_process(const char *socket, struct tally *tally, size_t process)
{
	static struct bench b;
	const pid_t pid = fork();

	if (pid != 0)
		return pid;

	int r = take_part(&b, socket, tally, process);
	if (r < 0)
		log_error("%s", b.err.message);
	bench_finish(&b);
	_exit(r < 0);
}

/* One that fails would leave the others at the barrier. */
static bool run_crowd(const char *socket, double *ret_trips_per_second)
{
	struct tally *tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t pids[PROCESSES] = { 0 };
	pthread_barrierattr_t shared;
	bool ok = true;
	int status;

	if (tally == MAP_FAILED)
		return false;
	pthread_barrierattr_init(&shared);
	pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
	pthread_barrier_init(&tally->barrier, &shared, PROCESSES);
	for (size_t i = 0; ok && i < PROCESSES; i++)
		ok = (pids[i] = start_process(socket, tally, i)) > 0;
	for (size_t ended = 0; ok && ended < PROCESSES; ended++) {
		const pid_t pid = wait(&status);

		ok = pid > 0 && status == 0;
		for (size_t i = 0; i < PROCESSES; i++)
			pids[i] = pids[i] == pid ? 0 : pids[i];
	}
	for (size_t i = 0; i < PROCESSES; i++) {
		if (pids[i] > 0 && kill(pids[i], SIGKILL) == 0)
			waitpid(pids[i], NULL, 0);
		for (size_t round = 0; round < rounds(); round++)
			ret_trips_per_second[round] += tally->trips_per_second[round][i];
	}
	munmap(tally, sizeof *tally);
	return ok;
}

/* Every step must have the bits of the first process's own. */
static bool print_steps(void)
{
	bool all_right = true;

	printf("\nMicroseconds for a client's decode step of %d layers, replayed as a graph, by the number of "
	       "clients.\n",
	       options.quick ? QUICK_STEP_LAYERS : STEP_LAYERS);
	printf("%-16s %12zu %12zu\n", "", client_counts[0], client_counts[1]);
	for (enum step_kind kind = 0; kind < N_STEP_KINDS; kind++) {
		double sum = 0;
		bool is_right = true;

		for (size_t i = 0; i < PROCESSES; i++) {
			sum += steps[kind][i].us[1];
			is_right &= steps[kind][i].bits && steps[kind][i].bits == steps[STEP_IN_ONE_PROCESS][0].bits;
		}
		if (is_right)
			printf("%-16s %12.0f %12.0f\n", step_names[kind], steps[kind][0].us[0], sum / PROCESSES);
		else
			printf("%-16s %12s %12s\n", step_names[kind], "WRONG", "WRONG");
		all_right &= is_right;
	}
	return all_right;
}

int main(int argc, char **argv)
{
	double apart[ARRAY_SIZE(token_counts)] = { 0 }, served[ARRAY_SIZE(token_counts)] = { 0 };
	struct test_daemon daemon;
	struct error err;

	if (!trip_options_parse(argc, argv, &options))
		return EXIT_FAILURE;
	steps = mmap(NULL, N_STEP_KINDS * sizeof *steps, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (steps == MAP_FAILED || !run_crowd(NULL, apart))
		return EXIT_FAILURE;
	if (start_daemon(&daemon, &options, &err) < 0) {
		log_error("%s", err.message);
		return EXIT_FAILURE;
	}

	const bool ok = run_crowd(daemon.socket, served);
	if (test_daemon_stop(&daemon) != 0 || !ok)
		return EXIT_FAILURE;
	printf("Layers a second, of %d processes together, all with %s.\n", PROCESSES, options.tactic);
	printf("%6s %14s %14s %7s\n", "tokens", "each by itself", "through moed", "ratio");
	for (size_t round = 0; round < rounds(); round++)
		printf("%6u %14.1f %14.1f %7.2f\n", token_counts[round], apart[round], served[round],
		       served[round] / apart[round]);
	return print_steps() ? EXIT_SUCCESS : EXIT_FAILURE;
}
