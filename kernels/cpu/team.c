#include "kernels/cpu/team.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthreadpool.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/thread.h"
#include "common/util.h"
#include "kernels/arena.h"

/* About what it costs to sleep and be woken. Clients share the cores, so a longer wait gives the core up. */
#define SPIN_NS (50 * NS_PER_US)

/* ThreadSanitizer cannot see how pthreadpool or a lender orders its threads. */
#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define happens_before __tsan_release
#define happens_after __tsan_acquire
#else
#define happens_before(object) (void)(object)
#define happens_after(object) (void)(object)
#endif

/* A count that threads can wait on. */
struct latch {
	alignas(CACHE_LINE) atomic_uint count;
	atomic_bool has_sleepers;
};

struct stage {
	struct {
		alignas(CACHE_LINE) atomic_uint next;
	} tasks[MACHINE_MAX_NODES];
	struct latch ended;
};

struct team {
	pthreadpool_t pool; /* This is NULL if there is a lender. */
	team_lender *lender;
	uint32_t size;
	struct numa_nodes nodes;

	/* The run in progress. */
	void (*body)(struct member *member);
	void *context;
	uint32_t n_members;
	struct stage stages[TEAM_MAX_STAGES];
	struct latch arrived;
	atomic_uint n_borrowed;
};

static void relax(void)
{
#if defined(__x86_64__)
	__builtin_ia32_pause();
#elif defined(__aarch64__)
	__asm__ volatile("yield");
#endif
}

/* Every thread rounds to nearest and takes subnormals as zero, whatever its owner has chosen. */
#if defined(__x86_64__)
#define FLOAT_MODE 0x9fc0
#define get_float_mode __builtin_ia32_stmxcsr
#define set_float_mode __builtin_ia32_ldmxcsr
#elif defined(__aarch64__)
#define FLOAT_MODE 0x1080000
#define get_float_mode __builtin_aarch64_get_fpcr
#define set_float_mode __builtin_aarch64_set_fpcr
#else
#define FLOAT_MODE 0
#define get_float_mode() 0
#define set_float_mode(mode) (void)(mode)
#endif

static void latch_add(struct latch *latch, uint32_t amount, uint32_t goal)
{
	if (atomic_fetch_add(&latch->count, amount) + amount == goal && atomic_load(&latch->has_sleepers))
		syscall(SYS_futex, &latch->count, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void latch_wait(struct latch *latch, uint32_t goal)
{
	uint64_t deadline = now_ns() + SPIN_NS;
	uint32_t count;

	while ((count = atomic_load(&latch->count)) != goal) {
		if (now_ns() < deadline) {
			relax();
		} else {
			atomic_store(&latch->has_sleepers, true);
			syscall(SYS_futex, &latch->count, FUTEX_WAIT_PRIVATE, count, NULL, NULL, 0);
		}
	}
}

/* A stage has one of the two. */
struct task_body {
	team_task *task;
	team_task_run *run;
};

static void do_tasks(const struct member *member, struct task_body body, uint32_t first, uint32_t count)
{
	if (body.run)
		body.run(member, first, count);
	for (uint32_t i = 0; body.task && i < count; i++)
		body.task(member, first + i);
}

/* Runs one node's tasks until none is left, and returns how many that were. */
static uint32_t take_tasks(const struct member *member, atomic_uint *next, uint32_t node, struct task_list tasks,
			   struct task_body body)
{
	uint32_t ended = 0;

	for (uint32_t seen; (seen = *next) < tasks.n_each;) {
		const uint32_t wanted = MIN(DIV_ROUND_UP(tasks.n_each - seen, 2 * member->count), tasks.longest_run);
		const uint32_t first = atomic_fetch_add(next, wanted);

		if (first >= tasks.n_each)
			break;

		const uint32_t count = MIN(wanted, tasks.n_each - first);

		do_tasks(member, body, node * tasks.n_each + first, count);
		ended += count;
	}
	return ended;
}

static void run_stage(struct member *member, struct task_list tasks, struct task_body body)
{
	const uint32_t nodes = tasks.nodes, n_tasks = nodes * tasks.n_each;

	if (n_tasks == 0)
		return;
	if (member->count == 1) {
		for (uint32_t node = 0; node < nodes; node++)
			do_tasks(member, body, node * tasks.n_each, tasks.n_each);
		return;
	}

	struct stage *stage = &member->team->stages[member->stage++];
	const uint32_t own = nodes > 1 ? member->team->nodes.of_cpu[(unsigned)sched_getcpu() % CPU_SETSIZE] : 0;
	uint32_t ended = 0;

	for (uint32_t visit = 0; visit < nodes; visit++) {
		const uint32_t node = (own + visit) % nodes;

		ended += take_tasks(member, &stage->tasks[node].next, node, tasks, body);
	}
	latch_add(&stage->ended, ended, n_tasks);
	latch_wait(&stage->ended, n_tasks);
}

void team_stage_by_node(struct member *member, struct task_list tasks, team_task_run *run)
{
	run_stage(member, tasks, (struct task_body){ .run = run });
}

void team_stage(struct member *member, uint32_t n_tasks, team_task *task)
{
	run_stage(member, (struct task_list){ 1, n_tasks, 1 }, (struct task_body){ .task = task });
}

static void run_member(struct team *team, uint32_t index)
{
	happens_after(&team->body);
	struct member member = { .team = team, .context = team->context, .index = index, .count = team->n_members };
	const unsigned owners_mode = get_float_mode();

	set_float_mode(FLOAT_MODE);
	team->body(&member);
	set_float_mode(owners_mode);
}

static void run_own(void *opaque, size_t index)
{
	struct team *team = opaque;

	run_member(team, index);

	/* pthreadpool waits for a late thread by spinning for milliseconds, perhaps on the very core that it needs. */
	latch_add(&team->arrived, 1, team->size);
	if (index == 0)
		latch_wait(&team->arrived, team->size);
	happens_before(&team->pool);
}

/* A lender may give fewer threads than it was asked for. Those that come then do all of the tasks. */
static void run_borrowed(void *opaque)
{
	struct team *team = opaque;

	happens_after(&team->body);
	const uint32_t index = atomic_fetch_add(&team->n_borrowed, 1);
	if (index < team->size)
		run_member(team, index);
	happens_before(&team->pool);
}

void team_run(struct team *team, bool alone, void (*body)(struct member *member), void *context)
{
	team->body = body;
	team->context = context;
	team->n_members = alone ? 1 : team->size;
	if (team->n_members == 1) {
		run_member(team, 0);
		return;
	}
	memset(team->stages, 0, sizeof team->stages);
	memset(&team->arrived, 0, sizeof team->arrived);
	team->n_borrowed = 0;
	happens_before(&team->body);
	if (team->lender)
		team->lender(run_borrowed, team, team->size, 0);
	else
		pthreadpool_parallelize_1d(team->pool, run_own, team, team->size, PTHREADPOOL_FLAG_YIELD_WORKERS);
	happens_after(&team->pool);
}

static void do_nothing(struct member *member)
{
}

/* A new pool's threads spin for tens of milliseconds, unless a first run puts them to sleep. */
static int start_threads(struct team *team, struct error *err)
{
	int r = threads_check_room(team->size - 1, "the CPU back end", err);
	if (r == 0 && !(team->pool = pthreadpool_create(team->size)))
		r = error_no_memory(err);
	if (r == 0)
		team_run(team, false, do_nothing, NULL);
	return r;
}

int team_create(uint32_t threads, struct team **ret, struct error *err)
{
	return team_create_borrowing(threads, NULL, ret, err);
}

int team_create_borrowing(uint32_t threads, team_lender *lender, struct team **ret, struct error *err)
{
	if (threads > TEAM_MAX_THREADS)
		return error_set(err, -EINVAL, "%u threads are too many: the limit is %d", threads, TEAM_MAX_THREADS);

	struct team *team = aligned_alloc(alignof(struct team), sizeof *team);
	if (!team)
		return error_no_memory(err);

	cpu_set_t allowed;

	if (sched_getaffinity(0, sizeof allowed, &allowed) < 0) /* there are more cores than a set can hold */
		memset(&allowed, 0xff, sizeof allowed);
	*team = (struct team){ .lender = lender, .size = threads ? threads : machine_usable_cores("", &allowed) };
	machine_nodes(&allowed, &team->nodes);

	int r = lender ? 0 : start_threads(team, err);
	if (r < 0) {
		free(team);
		return r;
	}
	*ret = team;
	return 0;
}

void team_destroy(struct team *team)
{
	if (team)
		pthreadpool_destroy(team->pool);
	free(team);
}

uint32_t team_size(const struct team *team)
{
	return team->size;
}

const struct numa_nodes *team_nodes(const struct team *team)
{
	return &team->nodes;
}
