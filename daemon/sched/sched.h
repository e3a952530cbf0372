/* Decides which rows run next on one device. It does no I/O, allocates nothing, and is told the time.
 * docs/internals/scheduling.md gives the policy and its reasons.
 *
 * A job is quick while reading the weights is most of its cost, and bulk beyond that. Each model's quick jobs are one
 * lane, for which convoy.c decides, and all bulk jobs are another. Lanes share the device's time by priority, as in
 * stride scheduling: a "pass" is the time that something has had, divided by its weight, and the lowest goes next. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

#include "daemon/sched/cost.h"
#include "kernels/batch.h"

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
	double pass;
};

/* The state of one model on one device. */
struct sched_model {
	TAILQ_ENTRY(sched_model) link;
	/* The clients whose first quick job is for this model, and those that its convoy expects back. */
	struct sched_lane lane;
	struct cost_model cost;
	uint32_t n_layers; /* Number of the model's layers on this device. */
	bool shares_device;

	/* A step is one batch of the convoy. These describe the latest. */
	uint64_t step;
	const struct sched_queue *passed; /* The layer that the step ran. */
	uint64_t stepped_ns;		  /* Time at which the step ended; NEVER while it runs. */
	/* Steps that have left some client waiting, since the convoy last grew or a new client first came back. */
	uint32_t fruitless_steps;
};

/* A queue holds the jobs for one layer, which may share a batch. */
struct sched_queue {
	struct sched_model *model;
	struct cost_shape shape;
	uint32_t max_slots;   /* The most slots that a batch may have. */
	uint32_t chunk_slots; /* A batch with this many slots takes no further job. */
	uint32_t quick_slots; /* A client may have this many slots in quick jobs; further jobs are bulk. */
	struct sched_jobs quick, bulk;

	/* Before each decision, convoy.c sums these over the clients whose first quick job is here. */
	struct queue_totals {
		double weight, convoy_weight, loads;
		uint64_t latest_ns;	/* Time at which the last of those jobs began to wait. */
		uint64_t hold_limit_ns; /* Earliest time at which one of them is halfway to its deadline. */
	} totals;
};

/* A pause lasts from the answer to a client's quick job until its next one, on whatever devices the two run. So all
 * schedulers share this record of a client. It starts zeroed. */
struct sched_pauses {
	uint64_t since_ns; /* when the present pause began, or 0 if the client is not pausing */
	uint64_t recent[SCHED_PAUSES], count;
	uint64_t median_ns;
};

/* The state of one client on one device. */
struct sched_client {
	struct sched_pauses *pauses;
	struct sched_jobs quick, bulk; /* Jobs with rows left to issue, by priority and then by age. */
	uint64_t quick_slots;	       /* Slots in the client's quick jobs, issued or not. */
	uint64_t bulk_jobs;	       /* Number of the client's bulk jobs, issued or not. */
	bool overlaps;		       /* Whether its latest quick job came while it had a bulk one. */
	uint64_t last_batch;

	/* These fields apply while the client is in a model's lane. */
	struct sched_model *model; /* The model whose lane it is in, or NULL. */
	TAILQ_ENTRY(sched_client) link;
	double weight, loads, work; /* Figures of its first quick job, or else of the last one that it had. */
	uint64_t waiting_ns;	    /* Time at which that job became its first. */
	uint64_t step;		    /* The client is in the convoy while this equals the model's step. */
	double turn_ns;		    /* Time up to which it has used its turns outside the convoy. */
	uint64_t answered_ns;	    /* Time at which its last quick job here ended; 0 if it has sent one since. */

	/* These fields apply while the client is in the bulk lane. */
	TAILQ_ENTRY(sched_client) bulk_link;
	double bulk_pass;
};

struct sched_job {
	/* The caller sets these. */
	struct sched_queue *queue;
	struct sched_client *client;
	uint32_t rows; /* Number of rows, at least 1. */
	uint32_t top_k;
	bool route_only;
	enum priority priority;
	/* The deadline, or NEVER. The scheduler hurries a job, but only the caller ends a late one. */
	uint64_t deadline_ns;

	bool bulk;
	uint32_t rows_issued;
	TAILQ_ENTRY(sched_job) queue_link, client_link;
};

struct sched_batch {
	struct sched_queue *queue;
	uint32_t rows, slots, clients;
	uint32_t loads;	    /* Number of slots that run an expert. */
	bool is_ahead;	    /* It was issued while another ran. */
	uint64_t step;	    /* Its model's step, once it was issued. */
	double bulk_weight; /* Summed weights of the bulk clients that waited when it was chosen. */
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
	size_t waiting_jobs; /* Number of the jobs with rows left to issue. */
	uint64_t started_ns; /* Time at which the running batch got the device. */

	/* The owner is the lane that has the device, to run a batch or to keep it idle. It may be NULL. */
	struct sched_lane *owner;
	double owner_weight;
	uint64_t owned_ns;

	/* The lane whose batch is queued behind the running one, or NULL. It is the owner once that has ended. */
	struct sched_lane *next_owner;
	double next_weight;

	/* These are the passes of the lane and of the bulk client that were chosen last. One that has been idle is
	 * raised to them, so that it cannot save up time. */
	double pass, bulk_pass;

	/* This is the pass that each bulk client would have now if the device could serve them all at once. A new
	 * client starts here. bulk_pass would not do, since it stands still while only new clients are chosen. */
	double bulk_clock;
	double bulk_weight; /* Summed weights of the bulk clients that waited at the last decision. */
};

/* Without `merge`, a batch holds rows of one job. */
void sched_init(struct sched *sched, uint32_t max_rows, bool merge);

/* `shares_device` says that the clients' pauses are work for the same device, so that it is never idle during one. */
void sched_add_model(struct sched *sched, struct sched_model *model, bool shares_device);

/* The model must have no jobs. */
void sched_remove_model(struct sched *sched, struct sched_model *model);

/* max_slots is at least the top_k of any job. */
void sched_add_queue(struct sched_model *model, struct sched_queue *queue, struct cost_shape shape, uint32_t max_slots);

void sched_client_init(struct sched_client *client, struct sched_pauses *pauses);

/* Forgets a client, whose jobs have all been removed. */
void sched_client_leave(struct sched_client *client);

void sched_add(struct sched *sched, struct sched_job *job, uint64_t now);

/* Issues no more of the job's rows. It may be running. */
void sched_withdraw(struct sched *sched, struct sched_job *job, uint64_t now);

/* Ends a job that is not running, whether or not all of its rows have run. */
void sched_remove(struct sched *sched, struct sched_job *job, uint64_t now);

/* Call this while the device is idle. It returns true and issues a batch, or returns false and says when to ask again
 * unless a job is added sooner. That time may be NEVER. */
bool sched_next(struct sched *sched, uint64_t now, struct sched_batch *ret, uint64_t *ret_wake_ns);

/* As sched_next(), for a device that can queue one batch behind the one that is running. It issues a batch only shortly
 * before the other should end, and only if it would then start that batch at once. */
bool sched_next_ahead(struct sched *sched, const struct sched_batch *running, uint64_t now, struct sched_batch *ret,
		      uint64_t *ret_wake_ns);

/* Says that the oldest batch has run. Its jobs are still there; remove those whose last rows it had. */
void sched_finish(struct sched *sched, const struct sched_batch *batch, uint64_t now);
