/* A list of models and adapters, such as those that a config names. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/source.h"

/* A zeroed list is empty. */
struct source_list {
	struct source_list_entry {
		struct source source;
		bool is_adapter;
		char model[SOURCE_NAME_SIZE]; /* the name of the model, or of the adapter's model */
	} * entries;
	size_t count;
};

/* Here and in source_list_has(), NULL stands for an empty list. */
#define source_list_foreach(entry, list)                                                                               \
	for (const struct source_list_entry *(entry) = source_list_next(list, NULL); entry;                            \
	     (entry) = source_list_next(list, entry))

static inline const struct source_list_entry *source_list_next(const struct source_list *list,
							       const struct source_list_entry *entry)
{
	size_t next = entry ? (size_t)(entry - list->entries) + 1 : 0;

	return list && next < list->count ? &list->entries[next] : NULL;
}

/* Adds a model, or an adapter if `adapter_of` is the name of a model. */
int source_list_add(struct source_list *list, const struct source *source, const char *adapter_of, struct error *err);
void source_list_free(struct source_list *list);

/* Returns whether the list has that adapter of the model, or the model itself if `adapter` is NULL. */
bool source_list_has(const struct source_list *list, const char *model, const char *adapter);

static inline const char *adapter_name_of(const struct source_list_entry *entry)
{
	return entry->is_adapter ? entry->source.name : NULL;
}
