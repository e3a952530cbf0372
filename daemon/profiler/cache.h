/* Keeps the results of trials on disk, in a file for each GPU and kind of layer. Only the build that wrote a file reads
 * it, so its format may change at any time. */
#pragma once

#include "kernels/backend.h"

/* A key selects one file of the cache. `folder` is the value of --cache-dir, which is empty for the default. */
struct cache_key {
	const char *folder;
	const struct backend *backend;
	const struct trial_order *order;
};

/* Reads earlier results. Returns -ENOENT if there are none, -ESTALE if they are of another driver or build, -EBADMSG if
 * the file is damaged, or another error. */
int cache_read(const struct cache_key *key, struct trial ret[TACTIC_COUNT], struct error *err);
int cache_write(const struct cache_key *key, const struct trial trials[TACTIC_COUNT], struct error *err);
