/* A change to the catalog, which happens whole or not at all. It is prepared beside the event loop, which may take
 * minutes, and then committed on it in one step. */
#pragma once

#include "daemon/catalog/load.h"

struct change {
	const struct source_list *wanted; /* NULL stands for an empty one, here and next */
	const struct source_list *former; /* what this names goes, unless it is wanted */
	bool afresh;			  /* what is wanted is read again, even if its files have not changed */
	struct load load;
};

/* Reads what has to be read. A failure leaves the load's set empty. */
int change_prepare(struct change *change, const struct catalog *catalog, struct error *err);

/* Whether the commit will remove what an entry of `former` names. */
bool change_removes(const struct change *change, const struct catalog *catalog, const struct source_list_entry *entry);

void change_commit(struct change *change, struct catalog *catalog);
