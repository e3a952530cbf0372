/* A stream's wait has no timeout, and a replayed graph cannot ring the bell. So each mailbox has a thread that wakes
 * the daemon for a call that it has not seen, and releases the streams if the daemon is gone or stuck. That thread
 * never calls CUDA and takes no lock, since a waiting stream can block either. */
#pragma once

#include <pthread.h>

#include "proto/mailbox.h"

/* Set the first three fields, and zero the rest, before mailbox_watch_start(). */
struct mailbox_watch {
	struct mailbox_page *page;
	int bell;
	uint32_t timeout_ms; /* How long a call may make no progress. */

	pthread_t thread;
	atomic_bool is_dozing; /* The thread's ticks have grown longer than a millisecond. */
	int hint;	       /* This eventfd makes them short again. */
	atomic_int verdict;    /* The negative errno for which the thread has set `dead`, or 0. */
};

int mailbox_watch_start(struct mailbox_watch *watch, struct error *err);

/* Releases the streams for good, hangs up the bell and ends the thread. The caller closes the descriptor. */
void mailbox_watch_stop(struct mailbox_watch *watch);

/* Rings the bell if the daemon is asleep, and has the thread look each millisecond again. */
void mailbox_watch_wake(struct mailbox_watch *watch);

/* Returns 0 while the mailbox works, and afterwards why it does not. */
int mailbox_watch_check(const struct mailbox_watch *watch, struct error *err);
