#include "daemon/direct/lender.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "daemon/buffers/memfd.h"

#define TICK_NS (25 * NS_PER_MS)
#define SLEEP_AFTER_NS NS_PER_S

/* Each log may take this share of the loop's time. */
#define READING_SHARE 0.1
#define READING_BURST_NS (10 * NS_PER_MS)

/* ---- Following the logs ---- */

static struct path_client *path_of(const struct borrower *borrower)
{
	return &borrower->requester->path;
}

void borrower_wake(struct borrower *borrower)
{
	struct lender *lender = borrower->lender;
	const uint64_t now = borrower->active_ns = now_ns();

	if (!borrower->is_awake) {
		*path_of(borrower) = (struct path_client){ 0 };
		TAILQ_INSERT_TAIL(&lender->choice.clients, path_of(borrower), link);
		borrower->is_awake = true;
	}
	if (!lender->tick.queue)
		timeout_set(&lender->tick, lender->timeouts, now + TICK_NS);
	borrower_read_log(borrower, &lender->entry, now);
}

static void stop_following(struct borrower *borrower)
{
	if (borrower->is_awake)
		TAILQ_REMOVE(&borrower->lender->choice.clients, path_of(borrower), link);
	borrower->is_awake = false;
}

/* The last look comes after the flag is set, so a client either is seen or sees the flag. */
static void sleep_if_idle(struct borrower *borrower, uint64_t now)
{
	if (path_of(borrower)->work > 0)
		borrower->active_ns = now;
	if (now < borrower->active_ns + SLEEP_AFTER_NS)
		return;
	borrower->log->merge = false;
	borrower->log->asleep = true;
	if (borrower->is_ignored || borrower->log->appended == borrower->position)
		stop_following(borrower);
}

static void on_tick(struct timeout *tick)
{
	struct lender *lender = container_of(tick, struct lender, tick);
	struct borrower *borrower;

	TAILQ_FOREACH (borrower, &lender->borrowers, link) {
		if (!borrower->is_awake)
			continue;
		borrower_read_log(borrower, &lender->entry, now_ns());
		path_of(borrower)->has_fewer_threads =
			lender->cpu && borrower->log->threads < lender->cpu->context->threads;
		sleep_if_idle(borrower, now_ns());
	}
	path_choice_update(&lender->choice, now_ns());
	TAILQ_FOREACH (borrower, &lender->borrowers, link)
		if (borrower->is_awake)
			borrower->log->merge = lender->choice.merge;
	if (!TAILQ_EMPTY(&lender->choice.clients))
		timeout_set(tick, lender->timeouts, now_ns() + TICK_NS);
}

void lender_read_logs(struct lender *lender)
{
	const uint64_t now = now_ns();
	struct borrower *borrower;

	TAILQ_FOREACH (borrower, &lender->borrowers, link)
		borrower_read_log(borrower, &lender->entry, now);
}

/* ---- Leases ---- */

static int find_image(const struct borrower *borrower, struct borrowing wanted, struct model **model,
		      struct adapter **adapter, struct layer **layer, struct error *err)
{
	const struct lender *lender = borrower->lender;
	const struct served_device *lent = wanted.on_gpu ? lender->gpu : lender->cpu;

	int r = catalog_find_handle(lender->loans.stats->catalog, wanted.model, model, err);
	if (r == 0)
		r = model_find_layer(*model, wanted.layer, layer, err);
	if (r == 0 && wanted.adapter)
		r = model_find_adapter_handle(*model, wanted.adapter, &borrower->requester->adapter_owner, adapter,
					      err);
	if (r == 0 && (!lent || (*layer)->backend != lent->backend))
		r = error_set(err, -ENOTSUP, "layer %u is on %s, and --direct does not lend it to a client's %s",
			      (*layer)->number, (*layer)->backend->device->name, wanted.on_gpu ? "GPU" : "CPU");
	if (r == 0 && wanted.on_gpu && *adapter && (*adapter)->owner)
		r = error_set(err, -ENOTSUP,
			      "an uploaded adapter is not lent on a GPU, where a graph would miss its replacement");
	return r;
}

int borrower_borrow(struct borrower *borrower, struct borrowing wanted, struct lent_image *ret, struct error *err)
{
	struct adapter *adapter = NULL;
	struct model *model;
	struct layer *layer;

	if (wanted.lease >= MAX_LEASES)
		return error_set(err, -EINVAL, "leases are numbered from 0 to %u, not %u", MAX_LEASES - 1,
				 wanted.lease);

	int r = find_image(borrower, wanted, &model, &adapter, &layer, err);
	if (r != 0)
		return r;

	const struct catalog_entry *entry = adapter ? &adapter->entry : &model->entry;
	struct loan **loan = &borrower->leases[wanted.lease];
	if (!*loan && !(*loan = loans_get(&borrower->lender->loans, entry, model)))
		return error_no_memory(err);
	if ((*loan)->entry != entry)
		return error_set(err, -EBUSY, "lease %u is on other weights; give it back first", wanted.lease);

	const size_t index = (size_t)(layer - model->layers);
	const struct backend_adapter *part = adapter ? adapter->parts[index] : NULL;
	const struct memory *image = !adapter ? &layer->weights->image : part ? &part->image : NULL;

	if (image)
		loan_add_layer(*loan, index, wanted.on_gpu, part ? part->bytes : layer->weights->bytes);
	*ret = (struct lent_image){ image ? (int)image->origin : -1, adapter && *adapter->unapplied };
	if (wanted.on_gpu && part)
		cuda_describe_adapter(part, &ret->description);
	else if (wanted.on_gpu && image)
		cuda_describe_layer(layer->weights, &ret->description);
	return 0;
}

/* The log is emptied first, since its records name the lease. */
void borrower_give_back(struct borrower *borrower, uint32_t lease)
{
	if (lease >= MAX_LEASES || !borrower->leases[lease])
		return;
	borrower_empty_log(borrower, &borrower->lender->entry);
	loans_put(&borrower->lender->loans, borrower->leases[lease]);
	borrower->leases[lease] = NULL;
	borrower->log->revoked[lease] = false;
}

void lender_revoke(struct lender *lender, const struct catalog_entry *entry)
{
	struct loan *loan = loans_find(&lender->loans, entry);
	struct borrower *borrower;

	if (!loan)
		return;
	lender_read_logs(lender);
	TAILQ_FOREACH (borrower, &lender->borrowers, link)
		for (uint32_t lease = 0; lease < MAX_LEASES; lease++)
			if (borrower->leases[lease] == loan)
				borrower->log->revoked[lease] = true;
	loans_revoke(&lender->loans, loan);
}

/* ---- Borrowers ---- */

int borrower_open(struct lender *lender, struct requester *requester, struct borrower **ret, int *ret_fd,
		  struct error *err)
{
	struct borrower *borrower = malloc(sizeof *borrower);
	struct call_log *log;

	const int fd = borrower ? memfd_make_mapped(sizeof *log, (void **)&log, err) : error_no_memory(err);
	if (fd < 0) {
		free(borrower);
		return fd;
	}
	log->asleep = true;
	*borrower = (struct borrower){ lender, .requester = requester, .log = log,
				       .budget = { READING_SHARE, READING_BURST_NS }, .claimed_ns = now_ns() };
	TAILQ_INSERT_TAIL(&lender->borrowers, borrower, link);
	*ret = borrower;
	*ret_fd = fd;
	return 0;
}

void borrower_close(struct borrower *borrower)
{
	if (!borrower)
		return;
	borrower_read_log(borrower, &borrower->lender->entry, now_ns());
	for (uint32_t lease = 0; lease < MAX_LEASES; lease++) {
		borrower->log->revoked[lease] = true;
		if (borrower->leases[lease])
			loans_put(&borrower->lender->loans, borrower->leases[lease]);
	}
	stop_following(borrower);
	TAILQ_REMOVE(&borrower->lender->borrowers, borrower, link);
	if (TAILQ_EMPTY(&borrower->lender->choice.clients))
		timeout_clear(&borrower->lender->tick);
	munmap(borrower->log, sizeof *borrower->log);
	free(borrower);
}

void lender_init(struct lender *lender, struct stats *stats, struct timeouts *timeouts)
{
	*lender = (struct lender){ .timeouts = timeouts, .loans = { stats }, .tick = { on_tick } };
	TAILQ_INIT(&lender->borrowers);
	path_choice_init(&lender->choice);
	for (size_t i = 0; i < stats->devices->count; i++)
		if (stats->devices->items[i].backend->device == &cpu_sharing_device)
			lender->cpu = &stats->devices->items[i];
	if (stats->devices->items->backend->shares_weights)
		lender->gpu = stats->devices->items;
}
