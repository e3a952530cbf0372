/* A stream cannot wake the daemon, so the event loop polls the mailboxes that are likely to get a call soon. The others
 * are asleep, and cost nothing until their bell rings. */
#pragma once

#include <sys/queue.h>

#include "daemon/loop/timer.h"
#include "proto/mailbox.h"

/* The poller's part of a mailbox. It starts zeroed, except for the first two fields. */
struct polled_page {
	struct mailbox_page *page;

	/* The page has left the poller when this runs. The id is whatever the client wrote, other than 0. */
	void (*on_request)(struct polled_page *polled, uint32_t id);

	struct mailbox_poller *poller; /* This is NULL unless the page is being polled. */
	TAILQ_ENTRY(polled_page) link;
	uint64_t until_ns;
};

struct mailbox_poller {
	TAILQ_HEAD(, polled_page) awake;
	size_t n_awake;
	uv_check_t
		after_io; /* Handle that takes requests once more before a batch can start, so that they can join it. */
	struct timer timer; /* Timer that ends the loop's sleep while any page is awake. */
};

/* Call mailbox_poller_close() whatever the result. A zeroed poller may be closed too. */
int mailbox_poller_open(struct mailbox_poller *poller, uv_loop_t *loop, struct error *err);
void mailbox_poller_close(struct mailbox_poller *poller);

/* Polls the page until it has a request, or has had none for a few milliseconds. */
void mailbox_poller_add(struct mailbox_poller *poller, struct polled_page *polled);

/* Accepts a page that is not being polled. */
void mailbox_poller_remove(struct polled_page *polled);

/* The loop calls this before it spins, since it would take the timer's event for work that the spinning had found. */
void mailbox_poller_pause(struct mailbox_poller *poller);
bool mailbox_poller_has_request(const struct mailbox_poller *poller);

/* Takes one request at most from each page. The loop calls this in each iteration, right before it may sleep. */
void mailbox_poller_run(struct mailbox_poller *poller);
