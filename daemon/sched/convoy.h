/* Decides for a model's lane, and pulls its clients into step.
 *
 * The clients of one batch are a convoy. The device waits for them to come back, and so moves through the layers with
 * them. The others advance more slowly, until the convoy reaches their layer and they join it. Nothing here knows in
 * which order layers are used. If a model is split, each device has a convoy of its own, and keeps expecting the
 * members that are busy on another device. So the same clients stay together on all of them. */
#pragma once

#include "daemon/sched/sched.h"

/* Each lane proposes what it would do with the idle device, and the scheduler picks one proposal. */
struct proposal {
	struct sched_lane *lane;
	double weight; /* the highest weight of the lane's clients */

	struct sched_job *job; /* The job that would lead the batch; NULL if nothing waits. */
	double cost_ns;	       /* how long that batch would take */
	enum run_kind {
		RUN_FILLER, /* A batch for clients outside the convoy, in time that the convoy does not need. */
		RUN_TURN,   /* A batch for clients outside the convoy, whose turn is due. */
		RUN_STEP,   /* The convoy's next batch, or the first of a new convoy. */
	} kind;
	double round_ns; /* Length of a round: the time to run each client by itself, multiplied by its weight. */

	/* If hold_ns is in the future, the lane would rather wait until then for a client that is due at due_ns. */
	uint64_t due_ns, hold_ns;
};

static inline double priority_weight(enum priority priority)
{
	return priority == PRIORITY_LOW ? 1 : priority == PRIORITY_NORMAL ? 4 : 16;
}

/* Returns the number of slots that run an expert, in `rows` rows of the job. */
static inline uint32_t job_loads(const struct sched_job *job, uint32_t rows)
{
	return job->route_only ? 0 : rows * job->top_k;
}

/* Puts a client in the lane of its first quick job. Call it whenever another job has become the first. */
void convoy_place(struct sched_client *client, uint64_t now);
void convoy_forget(struct sched_client *client);

struct proposal convoy_propose(struct sched_model *model, bool merge, uint64_t now);

/* These bracket every batch, whichever lane proposed it. When convoy_start() is called, its jobs are still queued. */
void convoy_start(const struct proposal *proposal, const struct sched_batch *batch, uint64_t now);
void convoy_finish(const struct sched_batch *batch, uint64_t now);

/* Undoes convoy_finish() for a batch that is still running. `stepped_ns` is what its model had before. */
void convoy_take_back_finish(const struct sched_batch *batch, uint64_t stepped_ns);
