#include "daemon/loop/service.h"

#include <inttypes.h>
#include <stdio.h>
#include <systemd/sd-daemon.h>

#include "common/text.h"
#include "common/util.h"

/* A load gets this long for its next step, which may be to read a layer of 10 GB over a network. */
#define STEP_LIMIT_US (UINT64_C(900) * 1000000)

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

void service_ready(const char *models, const char *device, const struct error *reload_failure)
{
	char status[400];

	snprintf(status, sizeof status, "Serving %.300s on %s%s", *models ? models : "no model", device,
		 reload_failure ? "; the last reload failed: " : "");
	notify("READY=1\n", status, reload_failure ? reload_failure->message : "");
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
