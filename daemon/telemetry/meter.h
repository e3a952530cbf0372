/* A meter records the work done for one client or for all of them, since the start and recently. */
#pragma once

#include "daemon/telemetry/histogram.h"
#include "daemon/telemetry/window.h"

enum measure {
	MEASURE_BATCH_TOKENS,
	MEASURE_BATCH_CLIENTS,
	MEASURE_REQUEST,
	MEASURE_QUEUE,
	MEASURE_COMPUTE,
	N_MEASURES
};

extern const struct measure_info {
	const char *name, *help; /* The name in JSON and in metrics, and the metric's help text. */
	const struct scale *scale;
} measures[N_MEASURES];

/* The work of a batch, or a client's share of it. */
struct work {
	uint64_t tokens;
	double busy_ns, bytes, flop;
	double wall_ns; /* Like busy_ns, except that time in which n devices were busy counts 1/n for each. */
};

struct usage {
	uint64_t elapsed_ns; /* Length of the period; only meter_read() sets it. */
	uint64_t requests_failed;
	uint64_t requests_direct; /* So many of the completed requests ran in their client. */
	struct work work;
	struct histogram histograms[N_MEASURES]; /* the histograms of durations count only completed requests */
};

struct meter {
	uint64_t in_flight, running; /* Requests that are in flight now, and those of them in a running batch. */
	uint64_t last_batch;

	uint64_t started_ns;
	struct window window;
	struct usage slices[WINDOW_SLICES], older;
};

void meter_init(struct meter *meter, uint64_t window_ns, uint64_t now);

struct batch_outline {
	uint64_t number; /* The batch's serial number, from 1. */
	uint32_t tokens, clients;
};

/* A batch is counted once, however many shares of it are added. */
void meter_add_work(struct meter *meter, const struct batch_outline *batch, const struct work *share, uint64_t now);
void meter_add_success(struct meter *meter, uint64_t queue_ns, uint64_t compute_ns, uint64_t now);
void meter_add_direct(struct meter *meter, uint64_t compute_ns, uint64_t now);
void meter_add_failure(struct meter *meter, uint64_t now);

struct usage meter_read(const struct meter *meter, enum period period, uint64_t now);
