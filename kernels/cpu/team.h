/* The back end's threads. They wake once per batch, go through its stages together, and sleep as soon as it ends. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "common/error.h"
#include "common/machine.h"

#define TEAM_MAX_THREADS 1024
#define TEAM_MAX_STAGES 12

struct team;

/* One thread's part in one team_run(). */
struct member {
	struct team *team;
	void *context;	       /* the body may replace it with something of this thread's own */
	uint32_t index, count; /* which of how many threads */
	uint32_t stage;	       /* how many times it has called team_stage() */
};

typedef void team_task(const struct member *member, uint32_t index);

/* Runs `body` on up to that many threads, and returns when it has ended on all. OpenMP's GOMP_parallel() is one. */
typedef void team_lender(void (*body)(void *argument), void *argument, unsigned threads, unsigned flags);

/* The calling thread counts as one of the threads. 0 selects one per core that this process may use. */
int team_create(uint32_t threads, struct team **ret, struct error *err);
/* Unless `lender` is NULL, this team starts no thread, and borrows them for each run. */
int team_create_borrowing(uint32_t threads, team_lender *lender, struct team **ret, struct error *err);
void team_destroy(struct team *team);
uint32_t team_size(const struct team *team);
const struct numa_nodes *team_nodes(const struct team *team);

/* Runs `body` on every thread or, if `alone`, on the caller's without waking the others. Subnormal floats count as zero
 * meanwhile: some processors take a hundred times longer over them, and clients choose the values. */
void team_run(struct team *team, bool alone, void (*body)(struct member *member), void *context);

/* Shares out tasks 0 to n_tasks - 1 in order, and returns when all have ended. Every member must make the same calls.
 * It waits for tasks, not for threads, so a thread that has not got a core yet holds nobody up. */
void team_stage(struct member *member, uint32_t n_tasks, team_task *task);

struct task_list {
	uint32_t nodes, n_each; /* So many NUMA nodes have so many tasks each, which are numbered node by node. */
	uint32_t longest_run;	/* A thread may take up to so many consecutive tasks at once. */
};

/* Does `count` consecutive tasks of one node. */
typedef void team_task_run(const struct member *member, uint32_t first, uint32_t count);

/* The same for tasks that stream memory. A thread starts with those of the node that it finds itself on, and then helps
 * the others. So no thread need be tied to a core, which a client may want. It takes long runs at first, since memory
 * is read fastest in long streams, and single tasks at the end, so that the threads finish together. */
void team_stage_by_node(struct member *member, struct task_list tasks, team_task_run *run);
