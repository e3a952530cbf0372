#include "client/lib/mailbox_watch.h"

#include <poll.h>
#include <signal.h>
#include <sys/socket.h>

#include "common/thread.h"

#define TICK_MS 1

void mailbox_watch_wake(const struct mailbox_watch *watch)
{
	if (watch->page->asleep)
		send(watch->bell, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL); /* A full bell is ringing already. */
}

/* Returns why the streams must be released, or 0 if the mailbox is dead already. It counts ticks and reads no clock, so
 * the time for which this process was itself stopped is not held against the daemon. */
static int await_trouble(const struct mailbox_watch *watch)
{
	const struct mailbox_page *page = watch->page;
	unsigned seen = page->progress;

	for (uint32_t stalled_ms = 0; stalled_ms < watch->timeout_ms;) {
		const bool has_hung_up = poll(&(struct pollfd){ watch->bell, POLLRDHUP }, 1, TICK_MS) > 0;

		if (page->dead)
			return 0;
		if (has_hung_up)
			return -ECONNRESET;
		if (page->request)
			mailbox_watch_wake(watch);

		const bool is_waiting = !page->done;
		const unsigned progress = page->progress;
		stalled_ms = is_waiting && progress == seen ? stalled_ms + TICK_MS : 0;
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

/* The program's signals are meant for its own threads, so this one starts with all of them blocked. */
int mailbox_watch_start(struct mailbox_watch *watch, struct error *err)
{
	sigset_t all, old;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &old);
	int r = thread_start(&watch->thread, "moe-mailbox", keep_watch, watch, err);
	pthread_sigmask(SIG_SETMASK, &old, NULL);
	return r;
}

void mailbox_watch_stop(struct mailbox_watch *watch)
{
	release_streams(watch);
	pthread_join(watch->thread, NULL);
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
