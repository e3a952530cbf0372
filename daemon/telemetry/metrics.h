/* Writes the statistics in Prometheus's text format. */
#pragma once

#include "daemon/telemetry/stats.h"

#define METRICS_CONTENT_TYPE "text/plain; version=0.0.4; charset=utf-8"

/* Returns NULL if memory is short. Release the text with free(). */
char *metrics_text(const struct stats *stats, uint64_t now);
