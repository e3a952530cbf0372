#include "daemon/config/roster.h"

#include <stdio.h>
#include <stdlib.h>

int roster_add(struct roster *roster, const struct source *source, const char *adapter_of, struct error *err)
{
	struct roster_entry entry = { *source, adapter_of != NULL };

	snprintf(entry.model, sizeof entry.model, "%s", adapter_of ? adapter_of : source->name);
	if (roster_has(roster, entry.model, adapter_name_of(&entry)))
		return error_set(err, -EEXIST, "two %s are called '%s'; name them with NAME=DIR",
				 adapter_of ? "adapters of one model" : "models", source->name);

	struct roster_entry *entries = reallocarray(roster->entries, roster->count + 1, sizeof entry);
	if (!entries)
		return error_no_memory(err);
	entries[roster->count++] = entry;
	roster->entries = entries;
	return 0;
}

void roster_free(struct roster *roster)
{
	free(roster->entries);
	*roster = (struct roster){ 0 };
}

bool roster_has(const struct roster *roster, const char *model, const char *adapter)
{
	roster_foreach (entry, roster)
		if (entry->is_adapter == (adapter != NULL) && strcmp(entry->model, model) == 0 &&
		    (!adapter || strcmp(entry->source.name, adapter) == 0))
			return true;
	return false;
}
