/* A mailbox is a page that a client's CUDA stream shares with the daemon. The stream posts the id of a prepared call,
 * and waits until the daemon has run it. This layout is part of the protocol, and docs/internals/mailbox.md has the
 * rules. */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "common/error.h"

#define MAILBOX_BYTES 4096
#define MAILBOX_CLIENT_OFFSET 2048 /* The protocol leaves the page from here on to the client. */
#define MAILBOX_MAX_CALLS 16384u

struct mailbox_failure {
	uint32_t code;	 /* A Linux errno. */
	uint32_t reason; /* A Reason of the protocol. */
	uint32_t call;	 /* The id of the call that failed; 0 if the failure is the mailbox's own. */
	char message[500];
};

/* Fields that are written at different moments have their own cache lines. */
struct mailbox_page {
	/* The stream writes a call's id here, and the daemon exchanges it for 0. */
	alignas(64) atomic_uint request;
	atomic_uint rows; /* The stream writes this first. Unless it is 0, the call runs at most so many of its rows. */

	/* The stream waits until these two, read as one 64-bit gate, are at least 1. It clears `done` before it posts a
	 * call, and the daemon sets it again. Either process may set `dead`, which then lets every wait pass. */
	alignas(64) atomic_uint done;
	atomic_uint dead;

	/* The daemon writes these. */
	alignas(64) atomic_uint asleep;	  /* The daemon will not look at `request` until the bell rings. */
	alignas(64) atomic_uint progress; /* Number of calls that have ended, and of their earlier chunks. */
	atomic_uint failures;		  /* Number of calls that have failed. */

	/* The client writes the value of `failures` here once it has reported them. */
	alignas(64) atomic_uint checked;

	alignas(64) struct mailbox_failure failure; /* The first failure that `checked` does not cover. */
	struct mailbox_failure end;		    /* Why the daemon has set `dead`, if it has. */
};

/* Does on the CPU what a stream does to post a call. */
static inline void mailbox_page_post(struct mailbox_page *page, uint32_t call)
{
	page->done = false;
	page->request = call;
}

/* Returns whether a stream's wait would pass. */
static inline bool mailbox_page_passes(const struct mailbox_page *page)
{
	return page->done || page->dead;
}

void mailbox_failure_write(struct mailbox_failure *record, uint32_t call, const struct error *failure);

/* Copies the record to *err, and returns its code. The record may hold anything. */
int mailbox_failure_read(const struct mailbox_failure *record, struct error *err);

/* Returns the first failure of a call since the last time, or 0 if there has been none. */
int mailbox_page_take_failure(struct mailbox_page *page, struct error *err);
