/* What the soak's processes share. */
#pragma once

#include <moe.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>

#include "tests/support/daemon.h"

#define MODEL "main"
#define ADAPTER "lora"
#define SCRAPE "GET /metrics HTTP/1.0\r\n\r\n"
#define HIDDEN 64
#define N_LAYERS 2
#define N_VERSIONS 2 /* of the model, and of the adapter */
#define N_ROWS 32
#define ROW_BYTES sizeof(float[HIDDEN])
#define PATIENCE_MS 120000 /* after which a reply counts as lost */

/* In memory that all of them map. */
struct soak {
	struct test_daemon daemon;
	bool on_gpu;
	uint16_t metrics_port;
	char models[N_VERSIONS][64], adapters[N_VERSIONS][64], spare[64];

	/* A row's bits do not depend on its batch, so each is run once beforehand. The last adapter is none. */
	uint64_t model_fingerprints[N_VERSIONS], adapter_fingerprints[N_VERSIONS];
	float inputs[N_ROWS][HIDDEN];
	float outputs[N_VERSIONS][N_VERSIONS + 1][N_LAYERS][N_ROWS][HIDDEN];

	atomic_bool ending; /* every client finishes what it has begun, and exits */
	atomic_ulong checked, posted, stale, misdeeds, changes;
};

extern struct soak *soak;

/* Ends this process, and so the soak, with a failure. */
__attribute__((noreturn, format(printf, 1, 2))) void fail(const char *format, ...);

/* For a call that explains itself in a variable named err. */
#define must(call) ((call) < 0 ? fail("%s: %s", #call, err.message) : (void)0)

#define SOURCE(...) (&(struct moe_source){ sizeof(struct moe_source), 0, __VA_ARGS__ })

static inline unsigned below(unsigned n)
{
	return (unsigned)lrand48() % n;
}

static inline bool same_bits(const void *a, const void *b, size_t rows)
{
	return memcmp(a, b, rows * ROW_BYTES) == 0;
}

struct moe_client *connect_patiently(const char *socket);
unsigned version_of(const uint64_t fingerprints[N_VERSIONS], uint64_t fingerprint);

/* Makes this process and its children unprivileged, with few descriptors. It keeps the right to `folder` and to $MOED.
 */
void confine(const char *folder);

/* Starts the daemon with a metrics port. With `unread_log`, its log is a pipe that stays full until stop_daemon(). */
void start_daemon(const char *device, bool unread_log);
int stop_daemon(void);

/* Returns a new socket that is connected to the metrics port, or with SOCK_NONBLOCK on its way there. */
int connect_to_metrics(int flags);

/* Scrapes once. The port is then done with all earlier connections. */
void await_metrics(void);

/* Each is one turn of a kind of process. */
void use_library(void);
void count_replies(void);
void post_calls(void);
void misbehave(void);
void operate(void);
