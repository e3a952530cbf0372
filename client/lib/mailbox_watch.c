#include "client/lib/mailbox_watch.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/thread.h"
#include "common/util.h"

/* An idle mailbox is looked at less and less often, so that a call without a hint waits for at most this share of the
 * pause before it. The looking never stops, because nothing announces a replay. */
#define IDLE_MS_PER_TICK_MS 64
#define LONGEST_TICK_MS 100

static void ring(const struct mailbox_watch *watch)
{
	if (watch->page->asleep)
		send(watch->bell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); /* A full bell is ringing already. */
}

void mailbox_watch_wake(struct mailbox_watch *watch)
{
	ring(watch);
	if (watch->is_dozing && atomic_exchange(&watch->is_dozing, false))
		eventfd_write(watch->hint, 1);
}

/* Sleeps for one tick, and returns whether the bell has hung up. */
static bool tick(struct mailbox_watch *watch, uint32_t *idle_ms)
{
	const uint32_t ms = MAX(*idle_ms / IDLE_MS_PER_TICK_MS, 1);
	struct pollfd waits[] = { { watch->bell, POLLRDHUP }, { watch->hint, POLLIN } };

	watch->is_dozing = ms > 1;
	poll(waits, ARRAY_SIZE(waits), (int)ms);
	*idle_ms = MIN(*idle_ms + ms, LONGEST_TICK_MS * IDLE_MS_PER_TICK_MS);
	if (waits[1].revents && eventfd_read(watch->hint, &(eventfd_t){ 0 }) == 0)
		*idle_ms = 0;
	return waits[0].revents;
}

/* Returns why the streams must be released, or 0 if the mailbox is dead already. It counts ticks and reads no clock, so
 * the time for which this process was itself stopped is not held against the daemon. */
static int await_trouble(struct mailbox_watch *watch)
{
	const struct mailbox_page *page = watch->page;
	unsigned seen = page->progress;

	for (uint32_t stalled_ms = 0, idle_ms = 0; stalled_ms < watch->timeout_ms;) {
		const bool has_hung_up = tick(watch, &idle_ms);

		if (page->dead)
			return 0;
		if (has_hung_up)
			return -ECONNRESET;
		if (page->request)
			ring(watch);

		const bool is_waiting = !page->done;
		const unsigned progress = page->progress;
		stalled_ms = is_waiting && progress == seen ? stalled_ms + 1 : 0;
		idle_ms = is_waiting || progress != seen ? 0 : idle_ms;
		seen = progress;
	}
	return -ETIMEDOUT;
}

/* The hang-up makes a daemon that comes back withdraw the call. */
static void release_streams(const struct mailbox_watch *watch)
{
	watch->page->dead = true;
	shutdown(watch->bell, SHUT_RDWR);
}

static void *keep_watch(void *argument)
{
	struct mailbox_watch *watch = argument;

	watch->verdict = await_trouble(watch);
	release_streams(watch);
	return NULL;
}

int mailbox_watch_start(struct mailbox_watch *watch, struct error *err)
{
	watch->hint = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	if (watch->hint < 0)
		return error_errno(err, "cannot make the mailbox's eventfd");

	const sigset_t before = signals_block_all();
	int r = thread_start(&watch->thread, "moe-mailbox", keep_watch, watch, err);
	signals_restore(&before);
	if (r < 0)
		close(watch->hint);
	return r;
}

void mailbox_watch_stop(struct mailbox_watch *watch)
{
	release_streams(watch);
	pthread_join(watch->thread, NULL);
	watch->is_dozing = false;
	close(watch->hint);
}

int mailbox_watch_check(const struct mailbox_watch *watch, struct error *err)
{
	if (!watch->page->dead)
		return 0;
	if (watch->verdict == -ECONNRESET)
		return error_set(err, -ECONNRESET, "lost the daemon: it has hung up on the mailbox");
	if (watch->verdict == -ETIMEDOUT)
		return error_set(err, -ETIMEDOUT, "the daemon made no progress on a call for %u ms; open a new mailbox",
				 watch->timeout_ms);
	return mailbox_failure_read(&watch->page->end, err);
}
