#include "tests/bench/ceilings.h"

#include <stdlib.h>

#include "common/util.h"
#include "kernels/cpu/family.h"
#include "kernels/cpu/pages.h"
#include "kernels/cpu/team.h"

/* Samples go round a buffer that is far larger than any cache. */
#define BUFFER_SIZE ((size_t)2 << 30)
#define SAMPLE_SIZE ((size_t)512 << 20)
#define READ_TASK_SIZE ((size_t)1 << 20)
#define MAX_LEAD_BYTES 8192

/* Independent chains: as many as the units times their latency, which is at most 2 * 5 on x86 and 4 * 4 on Arm. */
#if defined(__aarch64__)
#define FMA_CHAINS 16
#else
#define FMA_CHAINS 12
#endif
#define FMA_TASK_STEPS 50000
#define FMA_TASKS_PER_THREAD 100

#define UNROLL _Pragma("GCC unroll 16")

struct reading {
	size_t streams; /* how many places a thread reads from in turn */
	size_t lead;	/* how many bytes ahead it prefetches, or 0 */
};

static const struct reading readings[] = { { 1, 0 }, { 1, 4096 }, { 1, MAX_LEAD_BYTES }, { 2, 4096 }, { 4, 2048 } };

struct loops {
	uint32_t lanes;
	void (*read)(const char *data, struct reading reading);
	void (*multiply_add)(void);
};

struct ceilings {
	const struct loops *loops;
	struct team *team;
	struct memory buffer;
	size_t offset;
	struct reading reading;
};

/* This file is compiled with contraction on, so a * b + c is one instruction wherever there is one. */
#define DEFINE_LOOPS(name, n_lanes, ...)                                                                               \
	typedef float name##_vec __attribute__((vector_size((n_lanes) * sizeof(float))));                              \
                                                                                                                       \
	__attribute__((__VA_ARGS__)) static void name##_read(const char *data, struct reading reading)                 \
	{                                                                                                              \
		size_t length = READ_TASK_SIZE / reading.streams;                                                      \
                                                                                                                       \
		for (size_t at = 0; at < length; at += CACHE_LINE) {                                                   \
			for (const char *line = data + at; line < data + READ_TASK_SIZE; line += length) {             \
				if (reading.lead)                                                                      \
					__builtin_prefetch(line + reading.lead);                                       \
				UNROLL                                                                                 \
				for (size_t i = 0; i < CACHE_LINE / sizeof(name##_vec); i++)                           \
					(void)((const volatile name##_vec *)line)[i];                                  \
			}                                                                                              \
		}                                                                                                      \
	}                                                                                                              \
                                                                                                                       \
	__attribute__((__VA_ARGS__)) static void name##_multiply_add(void)                                             \
	{                                                                                                              \
		volatile name##_vec opaque = (name##_vec){ 0 } + 0.5f;                                                 \
		name##_vec half = opaque, chains[FMA_CHAINS];                                                          \
                                                                                                                       \
		UNROLL                                                                                                 \
		for (int c = 0; c < FMA_CHAINS; c++)                                                                   \
			chains[c] = opaque;                                                                            \
		for (int step = 0; step < FMA_TASK_STEPS; step++) {                                                    \
			UNROLL                                                                                         \
			for (int c = 0; c < FMA_CHAINS; c++)                                                           \
				chains[c] = chains[c] * half + half;                                                   \
		}                                                                                                      \
		UNROLL                                                                                                 \
		for (int c = 0; c < FMA_CHAINS; c++)                                                                   \
			opaque = chains[c];                                                                            \
	}                                                                                                              \
                                                                                                                       \
	static const struct loops name##_loops = { n_lanes, name##_read, name##_multiply_add }

DEFINE_LOOPS(portable, 4, noinline);
#if defined(__x86_64__)
DEFINE_LOOPS(avx2, 8, target("avx2,fma"));
DEFINE_LOOPS(avx512, 16, target("avx512f"));
static const struct loops *const all_loops[] = { &avx512_loops, &avx2_loops, &portable_loops };
#elif defined(__aarch64__)
DEFINE_LOOPS(neon, 4, noinline);
static const struct loops *const all_loops[] = { &neon_loops, &portable_loops };
#else
static const struct loops *const all_loops[] = { &portable_loops };
#endif

static void read_task(const struct member *member, uint32_t task)
{
	const struct ceilings *ceilings = member->context;

	ceilings->loops->read((char *)ceilings->buffer.host + ceilings->offset + task * READ_TASK_SIZE,
			      ceilings->reading);
}

static void read_sample(struct member *member)
{
	team_stage(member, SAMPLE_SIZE / READ_TASK_SIZE, read_task);
}

static void fma_task(const struct member *member, uint32_t task)
{
	const struct ceilings *ceilings = member->context;

	(void)task;
	ceilings->loops->multiply_add();
}

static void fma_sample(struct member *member)
{
	team_stage(member, member->count * FMA_TASKS_PER_THREAD, fma_task);
}

static double seconds_for(struct ceilings *ceilings, void (*sample)(struct member *member))
{
	uint64_t start = now_ns();

	team_run(ceilings->team, false, sample, ceilings);
	return (double)(now_ns() - start) / NS_PER_S;
}

double ceilings_read_rate(struct ceilings *ceilings)
{
	double best = 0;

	for (size_t i = 0; i < ARRAY_SIZE(readings); i++) {
		ceilings->reading = readings[i];
		ceilings->offset = (ceilings->offset + SAMPLE_SIZE) % BUFFER_SIZE;

		double rate = SAMPLE_SIZE / seconds_for(ceilings, read_sample);

		best = MAX(best, rate);
	}
	return best;
}

double ceilings_flop_rate(struct ceilings *ceilings)
{
	double tasks = team_size(ceilings->team) * FMA_TASKS_PER_THREAD;

	return 2 * tasks * FMA_TASK_STEPS * FMA_CHAINS * ceilings->loops->lanes / seconds_for(ceilings, fma_sample);
}

static int choose_loops(struct ceilings *ceilings, struct error *err)
{
	struct family families[MAX_FAMILIES];

	family_list(families);
	for (size_t i = 0; i < ARRAY_SIZE(all_loops); i++) {
		if (all_loops[i]->lanes == families->lanes) {
			ceilings->loops = all_loops[i];
			return 0;
		}
	}
	return error_set(err, -ENOTSUP, "there are no loops to measure %s kernels against", families->name);
}

int ceilings_create(struct ceilings **ret, struct error *err)
{
	struct ceilings *ceilings = calloc(1, sizeof *ceilings);
	if (!ceilings)
		return error_no_memory(err);

	int r = choose_loops(ceilings, err);
	if (r == 0)
		r = team_create(0, &ceilings->team, err);
	if (r == 0)
		r = pages_map(BUFFER_SIZE + MAX_LEAD_BYTES, &ceilings->buffer, err);
	if (r < 0) {
		ceilings_destroy(ceilings);
		return r;
	}
	memset(ceilings->buffer.host, 1, BUFFER_SIZE); /* untouched pages would all be the one page of zeros */
	*ret = ceilings;
	return 0;
}

void ceilings_destroy(struct ceilings *ceilings)
{
	if (!ceilings)
		return;
	pages_unmap(&ceilings->buffer);
	team_destroy(ceilings->team);
	free(ceilings);
}
