/* The daemon's side of direct mode. The lender hands out the weights' descriptors, revokes them, reads the clients'
 * call logs, and tells the clients which path is faster. See docs/internals/direct.md. */
#pragma once

#include "daemon/direct/borrower.h"
#include "kernels/cuda/description.h"

struct lender {
	const struct served_device *cpu, *gpu; /* Each is NULL unless its weights are lent. */
	struct timeouts *timeouts;
	struct loans loans;
	TAILQ_HEAD(, borrower) borrowers;
	struct path_choice choice; /* Its clients are the borrowers that are awake. */
	struct timeout tick;	   /* This is set while any are. */
	struct call_entry entry;
};

void lender_init(struct lender *lender, struct stats *stats, struct timeouts *timeouts);

/* Brings the statistics up to date with every call log. */
void lender_read_logs(struct lender *lender);

/* Call this when a model or an adapter leaves the catalog. */
void lender_revoke(struct lender *lender, const struct catalog_entry *entry);

/* The caller owns *ret_fd, which is the call log. */
int borrower_open(struct lender *lender, struct requester *requester, struct borrower **ret, int *ret_fd,
		  struct error *err);
/* This revokes the borrower's leases. It accepts NULL. */
void borrower_close(struct borrower *borrower);

/* Reads the log now, and goes on reading it for as long as the client makes calls. */
void borrower_wake(struct borrower *borrower);

struct borrowing {
	uint64_t model, adapter, layer; /* `adapter` is 0 for the model's own weights. */
	uint32_t lease;
	bool on_gpu;
};

struct lent_image {
	int fd;		   /* This remains the daemon's. It is -1 if the adapter changes nothing in that layer. */
	bool experts_only; /* The adapter is refused for the operations that route. */
	struct image_description description; /* This is set for weights on a GPU. */
};

int borrower_borrow(struct borrower *borrower, struct borrowing wanted, struct lent_image *ret, struct error *err);

/* The client has unmapped that lease's weights. It is no error if there is no such lease. */
void borrower_give_back(struct borrower *borrower, uint32_t lease);
