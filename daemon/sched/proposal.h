/* What a lane would do with the device now. */
#pragma once

#include "daemon/sched/sched.h"

struct proposal {
	struct sched_lane *lane;
	double weight; /* the highest of its clients' */

	struct sched_job *job; /* to lead a batch, or NULL if nothing waits */
	double cost_ns;	       /* of that batch */
	enum run_kind {
		RUN_FILLER, /* beside the convoy, in time that it does not need */
		RUN_TURN,   /* beside the convoy, which waits */
		RUN_STEP,   /* the convoy's next, or the first of a new one */
	} kind;
	double round_ns; /* what a turn costs a client of weight 1 */

	/* It would rather wait until hold_ns, if that is in the future, for a client that is due at due_ns. */
	uint64_t due_ns, hold_ns;
};

static inline double priority_weight(enum priority priority)
{
	return priority == PRIORITY_LOW ? 1 : priority == PRIORITY_NORMAL ? 4 : 16;
}

static inline uint32_t job_loads(const struct sched_job *job, uint32_t rows)
{
	return job->route_only ? 0 : rows * job->top_k;
}
