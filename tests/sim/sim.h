/* A discrete-event simulation of clients, the real scheduler, and one or two devices. A seed gives the same run
 * everywhere. */
#pragma once

#include "daemon/sched/sched.h"

#define SIM_MAX_CLIENTS 256
#define SIM_MAX_DEVICES 2
#define SIM_MAX_MODELS 2
#define SIM_MAX_LAYERS 64
#define SIM_MAX_DEPTH 64

struct sim_machine {
	struct cost_shape shape;
	uint32_t n_layers;
	double (*layer_us)(const struct cost_shape *shape, uint32_t rows);
	double socket_us; /* a round trip */
	double launch_us; /* from the choice of a batch until the device can start it */

	/* On a GPU that the clients share, their pauses are work for it. It runs one process at a time, in order. */
	bool shared;
	double switch_us;

	/* A machine may have a second device, which holds the layers whose bits are set for their model. Only the shape
	 * and layer_us of `second` are used. */
	const struct sim_machine *second;
	uint64_t second_layers[SIM_MAX_MODELS];
};

/* 36 GB/s and 300 GFLOP/s, with 12 layers of H 1024, I 512, E 32, K 8. */
extern const struct sim_machine sim_cpu;

/* 48 layers of Qwen3-30B in BF16, shared with the clients. */
extern const struct sim_machine sim_h100;

/* The same, but the last 8 layers of the first model are on a CPU like that of sim_cpu. */
extern const struct sim_machine sim_h100_and_cpu;

/* Clients that are alike. Each walks the layers from a random one. */
struct sim_group {
	uint32_t clients, rows;
	double pause_us;	  /* between layers */
	double token_pause_us;	  /* more, after the last layer */
	double start_us, stop_us; /* 0 for the run's */
	enum priority priority;
	double deadline_us; /* a request that has waited so long is dropped; 0 for none */
	uint32_t depth;	    /* walks in flight for each client; 0 means 1 */
	uint32_t model;
	uint32_t first_layer, n_layers; /* that it keeps to; 0 means all */
	bool reconnects;		/* each request comes from a new client */
	double moves_us;		/* from then on it uses the second model; 0 for never */
};

struct sim_setup {
	struct sim_machine machine;
	struct sim_group groups[4];
	bool no_batching;
	bool queues_ahead;	   /* on the first device; a request with a deadline must then fit in one batch */
	bool one_scheduler;	   /* for comparison: the devices share one scheduler, and run one batch at a time */
	double warm_up_s, seconds; /* the score is of the time after the warm-up */
	unsigned short seed;
};

struct sim_score {
	struct sim_group_score {
		double rate, least_rate;    /* token-layers a second: of the whole group, and of its slowest client */
		double mean_us, longest_us; /* from arrival to answer */
		uint64_t dropped;
	} groups[4];
	double clients_per_batch;
	double held_us; /* for which a device stood idle while a request waited for it */
};

struct sim_score sim_run(const struct sim_setup *setup);
