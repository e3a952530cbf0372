/* Holds back a request until its CUDA event has fired. The CPU polls the event: if one of the daemon's streams waited
 * for it instead, a stuck client would stall everybody. */
#pragma once

struct request;

/* Passes the request to the dispatcher when its input is ready, or fails it after the input timeout. */
void event_wait_begin(struct request *request);

/* For a request that ends while it waits. */
void event_wait_end(struct request *request);
