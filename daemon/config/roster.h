/* A list of models and adapters, such as those that a config names. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "common/source.h"

/* Starts zeroed. */
struct roster {
	struct roster_entry {
		struct source source;
		bool is_adapter;
		char model[SOURCE_NAME_SIZE]; /* an adapter's, or a model's own name */
	} * entries;
	size_t count;
};

/* Here and in roster_has(), NULL stands for an empty roster. */
#define roster_foreach(entry, roster)                                                                                  \
	for (const struct roster_entry *(entry) = roster_next(roster, NULL); entry;                                    \
	     (entry) = roster_next(roster, entry))

static inline const struct roster_entry *roster_next(const struct roster *roster, const struct roster_entry *entry)
{
	size_t next = entry ? (size_t)(entry - roster->entries) + 1 : 0;

	return roster && next < roster->count ? &roster->entries[next] : NULL;
}

/* With the name of a model, it adds an adapter of that. */
int roster_add(struct roster *roster, const struct source *source, const char *adapter_of, struct error *err);
void roster_free(struct roster *roster);

/* A NULL adapter stands for the model itself. */
bool roster_has(const struct roster *roster, const char *model, const char *adapter);

static inline const char *adapter_name_of(const struct roster_entry *entry)
{
	return entry->is_adapter ? entry->source.name : NULL;
}
