/* These limit what clients may hold of the daemon. docs/reference.md lists them. */
#pragma once

#include <stdint.h>

#define MAX_CONNECTIONS 4096

/* These apply to each connection. */
#define MAX_REQUESTS 1024
#define MAX_RESOURCES 1024
#define MAX_SUBSCRIPTIONS 8
#define MAX_MAILBOXES 16 /* Each starts one request at a time, so this bounds a connection's turn on the loop. */
#define MAX_PREPARED_BYTES (32u << 20)
#define MAX_UPLOADED_LAYERS 2048
#define MAX_IPC_BYTES (UINT64_C(256) << 30)
/* A connection's commands wait while its unsent replies take more memory than this. */
#define MAX_UNSENT_BYTES (1u << 20)
/* A connection's commands wait while this many of its queries, openings and uploads are unanswered. */
#define MAX_QUEUED_COMMANDS 8

/* These apply to all connections together. Each still gets its ASSURED_ amount, so greedy clients cannot lock others
 * out. */
#define MAX_REQUESTS_IN_ALL 65536
#define ASSURED_REQUESTS 8
#define MAX_RESOURCES_IN_ALL 32768 /* with the assured ones, this stays under the kernel's 65530 mappings */
#define ASSURED_RESOURCES 4
#define MAX_SUBSCRIPTIONS_IN_ALL 256
#define ASSURED_SUBSCRIPTIONS 1
#define MAX_MAILBOXES_IN_ALL 1024
#define ASSURED_MAILBOXES 1
#define MAX_PREPARED_BYTES_IN_ALL (256u << 20)
#define ASSURED_PREPARED_BYTES (64u << 10)
#define MAX_UPLOADED_LAYERS_IN_ALL 4096 /* Each takes up to three of those mappings. */
#define MAX_ADMIN_JOBS 256
#define MAX_IPC_BYTES_IN_ALL (UINT64_C(16) << 40)
#define MAX_UNSENT_BYTES_IN_ALL (64u << 20) /* beyond this, the client that has the most is dropped */
#define HOST_BUFFER_SHARE 0.75		    /* Default limit on host buffers, as a share of what the weights leave. */

/* Clients cannot take the last quarter of the daemon's descriptors, or the last 1024 if that is fewer. */
#define RESERVED_FDS_DIVISOR 4
#define MAX_RESERVED_FDS 1024

#define MIN_SUBSCRIPTION_INTERVAL_MS 10

/* These are shares of the loop's time. All clients, all operators and the metrics port each get a DOCUMENT_SHARE. */
#define DOCUMENT_SHARE 0.05
#define DOCUMENT_BURST_NS (10 * NS_PER_MS)
#define SAMPLING_SHARE 0.01 /* Share for all clients' subscriptions together, and again for each operator's. */

/* These apply to the metrics port. */
#define MAX_SCRAPERS 32u
#define SCRAPE_TIMEOUT_S 10u
#define SCRAPE_GRACE_MS 1000 /* while the port is full, a connection that has been open for this long is closed */
