/* Tells systemd what state the daemon is in. Without $NOTIFY_SOCKET, these functions do nothing. */
#pragma once

#include "common/error.h"

/* These two set the status line, from any thread. service_progress() also gives a start or a reload more time. */
void service_status(const char *text);
void service_progress(const char *text);

/* Reports that the daemon is ready. `reload_failure` is NULL unless a reload has just failed. */
void service_ready(const char *models, const char *device, const struct error *reload_failure);

void service_reloading(void);
void service_stopping(const char *reason, uint64_t within_ms);
void service_failed(const struct error *failure);
