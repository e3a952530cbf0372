#include "proto/call_log.h"

#include <math.h>

#include "kernels/segment.h"

/* The sizes of a record's arrays, in bytes. */
struct record_sizes {
	size_t ids, scored, probability, all;
};

static struct record_sizes sizes_of(const struct call_record *record)
{
	struct record_sizes sizes = { (size_t)record->rows * record->top_k * sizeof(int32_t) };

	if (record->scored_rows) {
		sizes.scored = DIV_ROUND_UP(record->rows, 32) * sizeof(uint32_t);
		sizes.probability = record->experts * sizeof(float);
	}
	sizes.all = sizeof *record + sizes.ids + sizes.scored + sizes.probability;
	return sizes;
}

/* ---- The client's side ---- */

static void put(struct call_log *log, uint64_t *position, const void *data, size_t size)
{
	const size_t at = *position % CALL_LOG_BYTES, before_end = MIN(size, CALL_LOG_BYTES - at);

	memcpy(log->records + at, data, before_end);
	memcpy(log->records, (const char *)data + before_end, size - before_end);
	*position += size;
}

bool call_log_append(struct call_log *log, struct call_record record, const struct segment *segment)
{
	record.op = segment->op;
	record.rows = segment->rows;
	record.top_k = segment->top_k;
	record.scored_rows = segment->health.rows;
	record.squared_logsumexp = segment->health.squared_logsumexp;

	const struct record_sizes sizes = sizes_of(&record);
	uint64_t position = log->appended;
	const uint64_t used = position - log->taken;

	if (used + sizes.all > CALL_LOG_BYTES)
		return false;
	put(log, &position, &record, sizeof record);
	put(log, &position, segment->used_ids, sizes.ids);
	if (record.scored_rows) {
		put(log, &position, segment->health.scored, sizes.scored);
		put(log, &position, segment->health.probability, sizes.probability);
	}
	log->appended = position;
	return (log->asleep && atomic_exchange(&log->asleep, false)) ||
	       (used < CALL_LOG_BYTES / 2 && used + sizes.all >= CALL_LOG_BYTES / 2);
}

/* ---- The daemon's side ---- */

static void get(const struct call_log *log, uint64_t *position, void *data, size_t size)
{
	const size_t at = *position % CALL_LOG_BYTES, before_end = MIN(size, CALL_LOG_BYTES - at);

	memcpy(data, log->records + at, before_end);
	memcpy((char *)data + before_end, log->records, size - before_end);
	*position += size;
}

static bool has_possible_shape(const struct call_record *record)
{
	return record->op >= OP_EXPERTS && record->op < OP_END && record->rows && record->top_k &&
	       record->top_k <= LAYER_MAX_TOP_K && record->rows <= CALL_LOG_MAX_SLOTS / record->top_k &&
	       record->experts <= LAYER_MAX_EXPERTS && record->scored_rows <= record->rows;
}

/* Each scored row has probabilities that add up to 1, and a logsumexp that a float can hold. */
static bool has_possible_health(const struct router_health *health, uint32_t experts)
{
	double sum = 0;

	if (health->rows == 0)
		return true;
	for (uint32_t e = 0; e < experts; e++)
		sum += fabsf(health->probability[e]);
	return sum <= 1.01 * health->rows && health->squared_logsumexp >= 0 &&
	       health->squared_logsumexp <= 0x1p257 * health->rows;
}

int call_log_take(const struct call_log *log, uint64_t *position, uint64_t end, struct call_entry *ret,
		  struct error *err)
{
	const struct call_record *record = &ret->record;
	const uint64_t available = end - *position;

	get(log, position, &ret->record, sizeof *record);
	if (!has_possible_shape(record))
		return error_set(err, -EBADMSG, "a record has an impossible shape");

	const struct record_sizes sizes = sizes_of(record);
	if (available > CALL_LOG_BYTES || sizes.all > available)
		return error_set(err, -EBADMSG, "a record does not lie within the log");
	get(log, position, ret->ids, sizes.ids);
	get(log, position, ret->scored, sizes.scored);
	get(log, position, ret->probability, sizes.probability);
	ret->segment = (struct segment){
		.op = record->op,
		.rows = record->rows,
		.top_k = record->top_k,
		.used_ids = ret->ids,
		.health = { record->scored_rows, ret->scored, record->squared_logsumexp, ret->probability },
	};
	if (segment_find_bad_id(&ret->segment, record->experts) ||
	    !has_possible_health(&ret->segment.health, record->experts))
		return error_set(err, -EBADMSG, "a record has impossible routing");
	return 0;
}
