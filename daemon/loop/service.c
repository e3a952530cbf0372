#include "daemon/loop/service.h"

#include <inttypes.h>
#include <systemd/sd-daemon.h>

#include "common/log.h"
#include "common/text.h"
#include "daemon/server.h"

/* For the next step of a load, which may be to read a layer of 10 GB over a network. */
#define STEP_LIMIT_US (UINT64_C(900) * 1000000)

/* A batch that misses one look loses a quarter of the watchdog's time. */
#define LOOKS_PER_TIMEOUT 4

/* `state` is empty or ends in a newline. A status quotes names, which must not add a line of their own. */
static void notify(const char *state, const char *status, const char *more)
{
	char text[1024];

	snprintf(text, sizeof text, "%s%s", status, more);
	text_make_printable(text);
	sd_notifyf(0, "%sSTATUS=%s", state, text);
}

static void notify_with_time(const char *state, const char *status, uint64_t us)
{
	char both[128];

	snprintf(both, sizeof both, "%s=%" PRIu64 "\n", state, us);
	notify(both, status, "");
}

void service_status(const char *text)
{
	notify("", text, "");
}

void service_progress(const char *text)
{
	notify_with_time("EXTEND_TIMEOUT_USEC", text, STEP_LIMIT_US);
}

void service_announce(const struct server *server, const struct error *failure)
{
	struct name_list names = { "" };
	const struct model *model;
	char status[400];

	if (server->stage != STAGE_SERVING)
		return;
	TAILQ_FOREACH (model, &server->catalog.models, link)
		name_list_add(&names, model->entry.source.name);
	snprintf(status, sizeof status, "Serving %.300s on %s%s", *names.text ? names.text : "no model",
		 server->backend->device, failure ? "; the last reload failed: " : "");
	notify("READY=1\n", status, failure ? failure->message : "");
}

void service_reloading(void)
{
	notify_with_time("RELOADING=1\nMONOTONIC_USEC", "Reloading", now_ns() / NS_PER_US);
}

void service_stopping(const char *reason, uint64_t within_ms)
{
	notify_with_time("STOPPING=1\nEXTEND_TIMEOUT_USEC", reason, within_ms * 1000);
}

void service_failed(const struct error *failure)
{
	notify("", "Failed: ", failure->message);
}

/* Whether a call that had begun at the last look has not ended, and no other has. */
static bool has_stopped(struct pulse *pulse)
{
	bool stopped = pulse->ended == pulse->ended_before && pulse->ended < pulse->begun_before;

	pulse->begun_before = pulse->begun;
	pulse->ended_before = pulse->ended;
	return stopped;
}

static void look(uv_timer_t *timer)
{
	struct watchdog *watchdog = container_of(timer, struct watchdog, timer);
	bool batch = has_stopped(&watchdog->batches), opening = has_stopped(&watchdog->openings),
	     closing = has_stopped(&watchdog->closings);

	if (batch || opening || closing)
		log_warning("not feeding the watchdog: %s has not ended", batch ? "a batch"
									  : opening
										  ? "the opening of a buffer or event"
										  : "the closing of a buffer or event");
	else
		sd_notify(0, "WATCHDOG=1");
}

void watchdog_start(struct watchdog *watchdog, uv_loop_t *loop)
{
	uint64_t timeout_us;

	if (sd_watchdog_enabled(0, &timeout_us) <= 0)
		return;
	uv_timer_init(loop, &watchdog->timer);
	uv_timer_start(&watchdog->timer, look, 0, MAX(timeout_us / 1000 / LOOKS_PER_TIMEOUT, 1));
	uv_unref((uv_handle_t *)&watchdog->timer);
}
