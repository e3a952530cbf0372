/* Each lane proposes what it would do with the idle device, and the scheduler picks one proposal. */
#pragma once

#include "daemon/sched/sched.h"

struct proposal {
	struct sched_lane *lane;
	double weight; /* the highest weight of the lane's clients */

	struct sched_job *job; /* is to lead the batch; NULL if nothing waits */
	double cost_ns;	       /* how long that batch would take */
	enum run_kind {
		RUN_FILLER, /* it serves clients outside the convoy, in time that the convoy does not need */
		RUN_TURN,   /* it serves clients outside the convoy, whose turn is due */
		RUN_STEP,   /* it is the convoy's next batch, or the first of a new convoy */
	} kind;
	double round_ns; /* what a turn costs a client of weight 1 */

	/* If hold_ns is in the future, the lane would rather wait until then for a client that is due at due_ns. */
	uint64_t due_ns, hold_ns;
};

static inline double priority_weight(enum priority priority)
{
	return priority == PRIORITY_LOW ? 1 : priority == PRIORITY_NORMAL ? 4 : 16;
}

/* Returns how many slots of that many rows run an expert. */
static inline uint32_t job_loads(const struct sched_job *job, uint32_t rows)
{
	return job->route_only ? 0 : rows * job->top_k;
}
