/* Holds back a request until its CUDA event has fired. The CPU polls the event: if one of the daemon's streams waited
 * for it instead, a stuck client would stall everybody. */
#pragma once

#include "daemon/engine/request.h"

struct event_waiter {
	const struct config *config; /* has the input timeout, which a reload can change */
	struct device *device;	     /* the one that opened the events */
	struct watchdog *watchdog;
	struct timeouts polls;
};

/* Passes the request to its dispatcher when its input is ready, or fails it after the input timeout. */
void event_wait_begin(struct event_waiter *waiter, struct request *request);
