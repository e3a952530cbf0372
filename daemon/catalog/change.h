/* A change to the catalog happens whole or not at all. It is prepared on a pool thread, which may take
 * minutes, and then committed on the event loop in one step. */
#pragma once

#include "daemon/catalog/load.h"

struct change {
	const struct source_list *wanted; /* what is to be served; NULL stands for an empty list */
	const struct source_list *former; /* what is to be removed, unless it is also wanted; may be NULL too */
	bool afresh;			  /* what is wanted is read again, even if its files have not changed */
	struct upload *upload;		  /* an adapter to add besides; may be NULL */
	struct load load;
};

/* Loads whatever is wanted and is not served as it is. After a failure, nothing remains loaded. */
int change_prepare(struct change *change, const struct catalog *catalog, struct error *err);

/* Returns whether the commit will remove what an entry of `former` names. */
bool change_removes(const struct change *change, const struct catalog *catalog, const struct source_list_entry *entry);

void change_commit(struct change *change, struct catalog *catalog);
