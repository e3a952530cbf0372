/* A borrower is a client that may run layers itself. It has a call log, and a lease on each model and adapter whose
 * weights it maps. The client numbers its leases. */
#pragma once

#include "common/budget.h"
#include "daemon/direct/loans.h"
#include "daemon/engine/request_metrics.h"
#include "proto/call_log.h"

struct borrower {
	struct lender *lender;
	TAILQ_ENTRY(borrower) link;
	struct requester *requester;
	struct loan *leases[MAX_LEASES];

	struct call_log *log;
	uint64_t position;	 /* The log has been taken in up to here. */
	struct budget budget;	 /* This limits the loop's time for that. */
	bool is_ignored;	 /* The log has held something that no run of the kernels could have written. */
	uint64_t claimed_ns;	 /* The time of opening, plus all that the records claim. It cannot be in the future. */
	struct direct_call call; /* This sums the records of a call that has not ended. */

	bool is_awake;
	uint64_t active_ns; /* The client was last seen to make a call at this time. */
};

/* Adds the log's new records to the statistics. `entry` is scratch memory. */
void borrower_read_log(struct borrower *borrower, struct call_entry *entry, uint64_t now);

/* Reads the log, and skips what the budget leaves unread. */
void borrower_empty_log(struct borrower *borrower, struct call_entry *entry);
