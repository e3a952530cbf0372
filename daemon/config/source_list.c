#include "daemon/config/source_list.h"

#include <stdio.h>
#include <stdlib.h>

int source_list_add(struct source_list *list, const struct source *source, const char *adapter_of, struct error *err)
{
	struct source_list_entry entry = { *source, adapter_of != NULL };

	snprintf(entry.model, sizeof entry.model, "%s", adapter_of ? adapter_of : source->name);
	if (source_list_has(list, entry.model, adapter_name_of(&entry)))
		return error_set(err, -EEXIST, "two %s are called '%s'; name them with NAME=DIR",
				 adapter_of ? "adapters of one model" : "models", source->name);

	struct source_list_entry *entries = reallocarray(list->entries, list->count + 1, sizeof entry);
	if (!entries)
		return error_no_memory(err);
	entries[list->count++] = entry;
	list->entries = entries;
	return 0;
}

void source_list_free(struct source_list *list)
{
	free(list->entries);
	*list = (struct source_list){ 0 };
}

bool source_list_has(const struct source_list *list, const char *model, const char *adapter)
{
	source_list_foreach (entry, list)
		if (entry->is_adapter == (adapter != NULL) && strcmp(entry->model, model) == 0 &&
		    (!adapter || strcmp(entry->source.name, adapter) == 0))
			return true;
	return false;
}
