#include "daemon/direct/borrower.h"

#include "common/log.h"

/* No device runs a row, or a slot's arithmetic, faster than this. So a client cannot add much more to the daemon's
 * totals by lying than it could by making real calls. */
static const struct top_speed {
	double rows_per_ns, flop_per_ns;
} cpu_top_speed = { 0.1, 1e5 }, gpu_top_speed = { 10, 1e8 };

static double count_live_slots(const struct segment *segment)
{
	const size_t slots = op_table[segment->op].runs_experts ? (size_t)segment->rows * segment->top_k : 0;
	size_t live = 0;

	for (size_t i = 0; i < slots; i++)
		live += segment->used_ids[i] != EXPERT_NONE;
	return (double)live;
}

static bool is_possible(const struct borrower *borrower, const struct call_entry *entry, const struct layer *layer,
			uint64_t now)
{
	const struct call_record *record = &entry->record;
	const struct top_speed *top = layer->backend->device->is_gpu ? &gpu_top_speed : &cpu_top_speed;
	const double slots = count_live_slots(&entry->segment), ns = (double)record->compute_ns;

	return record->experts == layer->weights->sizes.experts && record->compute_ns <= now - borrower->claimed_ns &&
	       ns * top->rows_per_ns >= record->rows && ns * top->flop_per_ns >= slots * layer->queue.shape.slot_flop;
}

static int count_entry(struct borrower *borrower, const struct call_entry *entry, uint64_t now, struct error *err)
{
	const struct call_record *record = &entry->record;
	const struct loan *loan = record->lease < MAX_LEASES ? borrower->leases[record->lease] : NULL;

	if (loan && !loan->model) /* The call was running while its weights were revoked. */
		return 0;
	if (!loan || record->layer >= loan->model->n_layers)
		return error_set(err, -EBADMSG, "a record names no layer that the client has borrowed");

	struct layer *layer = &loan->model->layers[record->layer];
	if (!is_possible(borrower, entry, layer, now))
		return error_set(err, -EBADMSG, "a record does not fit its layer, or the time that has passed");

	borrower->claimed_ns += record->compute_ns;
	borrower->call.compute_ns += record->compute_ns;
	borrower->call.slots += (uint64_t)record->rows * record->top_k;
	count_direct_batch(borrower->requester, layer, &entry->segment, record->compute_ns, now);
	if (record->ends_call) {
		count_direct_call(borrower->requester, loan->model, layer, borrower->call, now);
		borrower->call = (struct direct_call){ 0 };
	}
	return 0;
}

void borrower_read_log(struct borrower *borrower, struct call_entry *entry, uint64_t now)
{
	static struct log_limit limit;
	const uint64_t end = borrower->log->appended;
	struct error err;
	int r = 0;

	if (borrower->is_ignored || end == borrower->position || budget_ready_ns(&borrower->budget) > now)
		return;

	const uint64_t start = thread_ns();
	now = now_ns(); /* Every record before `end` is older than this. */
	while (r == 0 && borrower->position != end) {
		r = call_log_take(borrower->log, &borrower->position, end, entry, &err);
		if (r == 0)
			r = count_entry(borrower, entry, now, &err);
	}
	borrower->log->taken = borrower->position;
	budget_spend(&borrower->budget, thread_ns() - start, now);
	if (r < 0) {
		borrower->is_ignored = true;
		log_limited(&limit, "a client's direct calls are no longer counted: %s", err.message);
	}
}

void borrower_empty_log(struct borrower *borrower, struct call_entry *entry)
{
	const uint64_t end = borrower->log->appended, before = borrower->position;

	borrower_read_log(borrower, entry, now_ns());
	if (borrower->position == before)
		borrower->log->taken = borrower->position = end;
}
