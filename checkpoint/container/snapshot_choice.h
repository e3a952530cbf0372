/* Chooses an older snapshot for a branch whose own has no weights.
 *
 * Fetching any file, such as a tokenizer, moves the branch's ref in the cache to the hub's newest commit. The cache
 * does not record where a ref pointed before, so the choice rests on the blobs that it knows the new commit to have,
 * and on when each ref and each file was written. */
#pragma once

#include "checkpoint/container/snapshot.h"

#define DEFAULT_BRANCH "main"

struct snapshot_choice {
	char commit[COMMIT_LENGTH + 1]; /* The chosen snapshot; empty if none can be trusted. */
	bool is_proven;			/* The branch's own commit is known to have the same weights. */

	/* The commits of the best few other sets of weights that might be the branch's. If nothing was chosen, those of
	 * other refs are listed too, with the refs' names. */
	struct name_list others;
};

/* `own` is the incomplete snapshot that `branch` points at. */
int snapshot_choose(const struct snapshot_request *request, const char *branch, const struct snapshot *own,
		    struct snapshot_choice *ret, struct error *err);
