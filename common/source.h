/* Where a model or an adapter comes from, and what it is called. */
#pragma once

#include <limits.h>

#include "common/error.h"

#define SOURCE_NAME_SIZE 128

struct source {
	char name[SOURCE_NAME_SIZE]; /* printable UTF-8 */
	char folder[PATH_MAX];	     /* a folder or a hub id */
};

/* If `name` is empty, the source is named after its folder. */
int source_init(struct source *source, const char *name, const char *folder, struct error *err);

/* Parses [NAME=]DIR. */
int source_parse(struct source *source, const char *text, struct error *err);

/* Takes a relative folder to be within `base`, unless it is not there and might be a hub id. */
int source_anchor(struct source *source, const char *base, struct error *err);
