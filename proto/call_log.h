/* A client that runs layers itself shares a call log with the daemon. The client appends a record for each batch, from
 * which the daemon keeps its statistics, and the daemon leaves its instructions beside them. Neither side ever waits
 * for the other. Both are of one build, so this layout is no interface. */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>

#include "kernels/arena.h"
#include "kernels/batch.h"

#define CALL_LOG_BYTES (256u << 10)
#define CALL_LOG_MAX_SLOTS 16384u /* in one record */
#define MAX_LEASES 256u

struct call_log {
	/* The client writes these. */
	alignas(CACHE_LINE) _Atomic(uint64_t) appended; /* Bytes since the start. */
	atomic_uint threads;				/* Number of threads that run the client's direct calls. */

	/* The daemon writes these, and never reads them. */
	alignas(CACHE_LINE) _Atomic(uint64_t) taken;
	atomic_uchar merge;  /* Calls are now faster through the daemon. */
	atomic_uchar asleep; /* The daemon no longer looks here. The client clears this, and sends ReadLog. */
	atomic_uchar revoked[MAX_LEASES];

	alignas(CACHE_LINE) char records[CALL_LOG_BYTES]; /* This is a ring. */
};

/* A record starts with this. The segment's used_ids follow, and then the arrays of its health, if it has scored rows.
 */
struct call_record {
	uint32_t lease, layer; /* `layer` is an index into the model's layers. */
	uint32_t op, rows, top_k, experts;
	uint32_t scored_rows;
	uint32_t ends_call;
	uint64_t compute_ns;
	double squared_logsumexp;
};

/* A record as the daemon has copied it out, and checked it against all but its layer. */
struct call_entry {
	struct call_record record;
	struct segment segment; /* This has no views, and its results point to the arrays below. */
	int32_t ids[CALL_LOG_MAX_SLOTS];
	uint32_t scored[CALL_LOG_MAX_SLOTS / 32];
	float probability[LAYER_MAX_EXPERTS];
};

/* Appends a segment that has run, or drops it if the log is full. The caller fills in the record's fields that the
 * segment lacks. Returns whether the daemon must be asked to read the log. */
bool call_log_append(struct call_log *log, struct call_record record, const struct segment *segment);

/* Copies out the record at *position, which is before `end`, and moves past it. The log may hold anything. */
int call_log_take(const struct call_log *log, uint64_t *position, uint64_t end, struct call_entry *ret,
		  struct error *err);
