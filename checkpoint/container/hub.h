/* Finds what a user means by a path or a Hugging Face hub id. Nothing is downloaded. */
#pragma once

#include "common/error.h"

/* `name` is a path, or else ORG/NAME[/FILE.gguf|:TAG][@REVISION] in the local cache, where a tag such as Q4_K_M chooses
 * a GGUF file. Unless `err` is NULL, it logs a warning if it takes another snapshot than the revision's own. Release
 * *ret_path with free(). */
int hub_resolve(const char *name, char **ret_path, struct error *err);
