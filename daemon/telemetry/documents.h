/* Makes the JSON documents that clients can ask for. */
#pragma once

#include "common/json.h"
#include "daemon/telemetry/stats.h"

/* Each returns a document's text, which the caller frees, or NULL if memory is short. */
char *stats_document(const struct stats *stats, uint64_t now);
char *models_document(const struct stats *stats);

/* Adds the keys that the whole daemon and each client have in common. */
void document_add_meter(json_object *out, const struct meter *meter, uint64_t now);
