/* What the daemon tells systemd. Without $NOTIFY_SOCKET, none of it does anything. */
#pragma once

#include <uv.h>

#include "common/error.h"

struct server;

/* Counts the calls of one kind that can hang in a device. */
struct pulse {
	uint64_t begun, ended;
	uint64_t begun_before, ended_before; /* at the watchdog's last look */
};

/* Feeds the watchdog, if there is one, for as long as the loop runs and no pulse has stopped. */
struct watchdog {
	uv_timer_t timer;
	struct pulse batches, openings, closings;
};

void watchdog_start(struct watchdog *watchdog, uv_loop_t *loop);

/* These two are safe from any thread. The second also gives a start or a reload more time. */
void service_status(const char *text);
void service_progress(const char *text);

/* Says that the daemon is ready, and what it serves. `failure` is that of a reload, or NULL. */
void service_announce(const struct server *server, const struct error *failure);

void service_reloading(void);
void service_stopping(const char *reason, uint64_t within_ms);
void service_failed(const struct error *failure);
