#include "daemon/loop/watchdog.h"

#include <systemd/sd-daemon.h>

#include "common/log.h"
#include "common/util.h"

/* A long batch that makes one check fail uses up only a quarter of systemd's timeout. */
#define CHECKS_PER_TIMEOUT 4

void watchdog_watch(struct watchdog *watchdog, struct progress *progress, const char *what)
{
	*progress = (struct progress){ .what = what };
	SLIST_INSERT_HEAD(&watchdog->watched, progress, link);
}

/* Calls have stalled if one was under way at the previous check, and none has ended since. */
static void check_progress(uv_timer_t *timer)
{
	struct watchdog *watchdog = container_of(timer, struct watchdog, timer);
	const char *stalled = NULL;

	for (struct progress *calls = SLIST_FIRST(&watchdog->watched); calls; calls = SLIST_NEXT(calls, link)) {
		if (calls->ended == calls->ended_before && calls->ended < calls->begun_before)
			stalled = calls->what;
		calls->begun_before = calls->begun;
		calls->ended_before = calls->ended;
	}
	if (stalled)
		log_warning("not feeding the watchdog: %s has not ended", stalled);
	else
		sd_notify(0, "WATCHDOG=1");
}

void watchdog_start(struct watchdog *watchdog, uv_loop_t *loop)
{
	uint64_t timeout_us;

	if (sd_watchdog_enabled(0, &timeout_us) <= 0)
		return;
	uv_timer_init(loop, &watchdog->timer);
	uv_timer_start(&watchdog->timer, check_progress, 0, MAX(timeout_us / 1000 / CHECKS_PER_TIMEOUT, 1));
	uv_unref((uv_handle_t *)&watchdog->timer);
}

void watchdog_check_error(struct watchdog *watchdog, const struct error *failure)
{
	if (failure->code == -ENOTRECOVERABLE)
		watchdog->on_device_lost(watchdog, failure);
}
