/* What clients may hold of the daemon. docs/protocol.md lists these. */
#pragma once

#include <stdint.h>

#define MAX_CONNECTIONS 4096

/* For each connection. */
#define MAX_REQUESTS 1024
#define MAX_RESOURCES 1024
#define MAX_SUBSCRIPTIONS 8
#define MAX_IPC_BYTES (UINT64_C(256) << 30)
#define MAX_UNSENT_BYTES (1u << 20) /* beyond this, its commands wait until it reads its replies */

/* For all together. A connection gets its assured few even so, which keeps greedy clients from locking others out. */
#define MAX_REQUESTS_IN_ALL 65536
#define ASSURED_REQUESTS 8
#define MAX_RESOURCES_IN_ALL 32768 /* with the assured ones, under the kernel's 65530 mappings for a process */
#define ASSURED_RESOURCES 4
#define MAX_SUBSCRIPTIONS_IN_ALL 256
#define MAX_ORDERS 256
#define MAX_IPC_BYTES_IN_ALL (UINT64_C(16) << 40)

#define MIN_SUBSCRIPTION_INTERVAL_MS 10
#define SAMPLING_SHARE 0.01 /* of the loop's time, for all clients' subscriptions, and again for each operator's */

/* For the metrics port. */
#define MAX_SCRAPERS 32u
#define SCRAPE_TIMEOUT_S 10u
