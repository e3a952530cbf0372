/* Decides which rows run next. Pure logic: no I/O, no allocation, and the time is passed in. docs/scheduling.md gives
 * the policy and its reasons.
 *
 * A job is quick while reading the weights is most of its cost, and bulk beyond that. Each model's quick jobs are one
 * lane, which convoy.c steers, and all bulk jobs are another. Lanes share the device's time by priority. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

#include "daemon/sched/cost.h"
#include "kernels/backend.h"

#define SCHED_PAUSES 7

/* The values are those of the protocol. */
enum priority {
	PRIORITY_LOW = -1,
	PRIORITY_NORMAL,
	PRIORITY_HIGH,
};

TAILQ_HEAD(sched_jobs, sched_job);

struct sched_lane {
	TAILQ_HEAD(, sched_client) clients;
	double pass; /* the time that it has had, over its weight. The lane with the least goes next */
};

struct sched_model {
	TAILQ_ENTRY(sched_model) link;
	struct sched_lane lane; /* the clients whose first quick job is for it, and those that its convoy expects */
	struct cost_model cost;
	uint32_t n_layers;
	bool shares_device;

	/* The convoy's latest step. */
	uint64_t step;
	const struct sched_queue *passed;
	uint64_t stepped_ns;	  /* when it ended; NEVER until then */
	uint32_t fruitless_steps; /* that left someone waiting, since it last grew or a new client came */
};

/* The jobs that may share a batch: one queue for each layer. */
struct sched_queue {
	struct sched_model *model;
	struct cost_shape shape;
	uint32_t max_slots;   /* of a batch */
	uint32_t chunk_slots; /* a batch that has these takes no further job */
	uint32_t quick_slots; /* a client's jobs beyond these are bulk */
	struct sched_jobs quick, bulk;

	/* The convoy's scratch: sums over the clients whose first quick job is here. */
	struct queue_totals {
		double weight, weight_aboard, loads;
		uint64_t latest_ns;   /* arrival */
		uint64_t patience_ns; /* the first is halfway to its deadline then */
	} totals;
};

struct sched_client {
	struct sched_jobs quick, bulk; /* that have rows to issue, by priority and then by age */
	uint64_t quick_slots;	       /* of its quick jobs, issued or not */
	uint64_t bulk_jobs;	       /* likewise */
	bool overlaps;		       /* its latest quick job came while it had a bulk one */
	uint64_t last_batch;

	/* In a model's lane. */
	struct sched_model *model; /* or NULL */
	TAILQ_ENTRY(sched_client) link;
	double weight, loads, work; /* of its first quick job, or else of its last */
	uint64_t waiting_ns;	    /* since when that job has been its first */
	uint64_t step;		    /* it is aboard the convoy while this is the model's */
	double turn_ns;		    /* its turns outside the convoy are paid for up to this time */
	uint64_t answered_ns;	    /* when its pause began; 0 outside one */
	uint64_t pauses[SCHED_PAUSES], n_pauses;
	uint64_t pause_ns; /* their median */

	/* In the bulk lane. */
	TAILQ_ENTRY(sched_client) bulk_link;
	double bulk_pass; /* the device's time that it has had, over its weight */
};

struct sched_job {
	/* Set by the caller. */
	struct sched_queue *queue;
	struct sched_client *client;
	uint32_t rows; /* at least 1 */
	uint32_t top_k;
	bool route_only;
	enum priority priority;
	uint64_t deadline_ns; /* or NEVER. The scheduler hurries; it is the caller who ends a job that is late */

	bool bulk;
	uint32_t rows_issued;
	TAILQ_ENTRY(sched_job) queue_link, client_link;
};

struct sched_batch {
	struct sched_queue *queue;
	uint32_t rows, slots, clients;
	uint32_t loads; /* the slots that run an expert */
	size_t n_parts;
	struct sched_part {
		struct sched_job *job;
		uint32_t first_row, rows;
	} parts[BATCH_MAX_SEGMENTS];
};

struct sched {
	uint32_t max_rows;
	bool merge;
	TAILQ_HEAD(, sched_model) models;
	struct sched_lane bulk;
	uint64_t batches;

	/* The lane that has the device, to run a batch or to keep it idle; or NULL. */
	struct sched_lane *owner;
	double owner_weight;
	uint64_t owned_ns;

	double pass, bulk_pass; /* of the lane and of the bulk client chosen last. Nobody saves up from before these */

	/* The pass that each bulk client would have now if the device could serve them all at once. A new client starts
	 * here. bulk_pass would not do, since it stands still while only new clients are chosen. */
	double bulk_clock;
	double bulk_weight; /* the sum over the bulk clients that were waiting when the running batch was chosen */
};

/* Without `merge`, a batch holds rows of one job. */
void sched_init(struct sched *sched, uint32_t max_rows, bool merge);

/* `shares_device` says that the clients' pauses are work for the same device, so that it is never idle during one. */
void sched_add_model(struct sched *sched, struct sched_model *model, bool shares_device);

/* It has no jobs. */
void sched_remove_model(struct sched *sched, struct sched_model *model);

/* max_slots is at least the top_k of any job. */
void sched_add_queue(struct sched_model *model, struct sched_queue *queue, struct cost_shape shape, uint32_t max_slots);

void sched_client_init(struct sched_client *client);

/* Forgets a client, whose jobs have all been removed. */
void sched_client_leave(struct sched_client *client);

void sched_add(struct sched *sched, struct sched_job *job, uint64_t now);

/* Ends a job that is not running, whether or not all of its rows have run. */
void sched_remove(struct sched *sched, struct sched_job *job, uint64_t now);

/* For an idle device. Returns true and issues a batch, or returns false and says when to ask again if no job is added
 * before: perhaps NEVER. */
bool sched_next(struct sched *sched, uint64_t now, struct sched_batch *ret, uint64_t *ret_wake_ns);

/* Says that the batch has run. Its jobs are still there; remove those that have no rows left. */
void sched_finish(struct sched *sched, const struct sched_batch *batch, uint64_t now);
