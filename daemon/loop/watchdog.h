/* Notices when a device stops working. If a call into a device hangs, systemd's watchdog is no longer fed, and systemd
 * restarts the daemon. If a call reports that the device is lost, the daemon is told to stop. */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "common/error.h"

/* Counts one kind of call that can hang in a device. Its owner raises `begun` and `ended` on the event loop. */
struct progress {
	uint64_t begun, ended;
	uint64_t begun_before, ended_before; /* the counts at the watchdog's previous check */
	const char *what;		     /* Words for one such call in the log, such as "a batch". */
	SLIST_ENTRY(progress) link;
};

/* A watchdog starts zeroed, except for its callback. */
struct watchdog {
	void (*on_device_lost)(struct watchdog *watchdog, const struct error *failure);
	SLIST_HEAD(, progress) watched;
	uv_timer_t timer;
};

void watchdog_watch(struct watchdog *watchdog, struct progress *progress, const char *what);

/* Feeds systemd's watchdog, if the unit has one, for as long as the loop runs and no watched call hangs. */
void watchdog_start(struct watchdog *watchdog, uv_loop_t *loop);

/* Every error from a device must be passed to this function, which calls on_device_lost() if the error is fatal. */
void watchdog_check_error(struct watchdog *watchdog, const struct error *failure);
