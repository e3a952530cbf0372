/* Where a model or an adapter comes from, and what it is called. */
#pragma once

#include <limits.h>

#include "common/error.h"

#define SOURCE_NAME_SIZE 128

struct source {
	char name[SOURCE_NAME_SIZE]; /* The name that clients ask for, in printable UTF-8. */
	char folder[PATH_MAX];	     /* A folder's path, or a hub id. */
};

/* If `name` is empty, the source is named after its folder. */
int source_init(struct source *source, const char *name, const char *folder, struct error *err);

/* Parses [NAME=]DIR. */
int source_parse(struct source *source, const char *text, struct error *err);

/* Puts `base` before a relative folder. A name that looks like a hub id is left alone, unless such a folder exists in
 * `base`. */
int source_anchor(struct source *source, const char *base, struct error *err);
