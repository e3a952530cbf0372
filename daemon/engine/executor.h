/* The executor is where requests enter, from any source. It checks each call, holds it back until its input is
 * ready, and passes it to the dispatcher of the device that holds its layer. Devices run their batches independently of
 * one another. */
#pragma once

#include "daemon/engine/dispatcher.h"

/* An executor starts zeroed. */
struct executor {
	const struct config *config;
	struct catalog *catalog;
	struct stats *stats;
	struct watchdog *watchdog;

	struct timeouts deadlines; /* The deadlines of all requests, which are also checked before each batch. */
	struct timeouts event_polls;
	struct dispatcher dispatchers[MAX_DEVICES]; /* one for each device, in the order of struct devices */
	size_t n_dispatchers;
};

/* Set the first four fields before this call. Call executor_close() whatever the result. */
int executor_open(struct executor *executor, uv_loop_t *loop, const struct devices *devices, struct error *err);

/* Stops the engines, which must be idle. */
void executor_close(struct executor *executor);

/* A model is added once its weights are loaded, and removed once no request refers to it. */
void executor_add_model(struct executor *executor, struct model *model);
void executor_remove_model(struct executor *executor, struct model *model);

void requester_init(struct requester *requester, struct executor *executor, const struct resource_table *resources);

/* Makes the schedulers forget a requester, all of whose requests have finished. */
void requester_destroy(struct requester *requester);

/* Starts a request, and keeps no pointer to the call or the sink. If this fails, the sink gets no answer. */
int executor_submit(struct requester *requester, const struct layer_call *call, const struct request_sink *sink,
		    struct error *err);

/* Checks a call that a stream is going to post, as executor_submit() would and by the further rules for such calls. It
 * starts nothing, and holds nothing afterwards. */
int executor_check_prepared(struct requester *requester, const struct layer_call *call, struct error *err);
