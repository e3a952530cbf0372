/* Finds what a user means by a folder or a Hugging Face hub id. Nothing is downloaded. */
#pragma once

#include "common/error.h"

/* `name` is a folder, or else ORG/NAME[@REVISION] in the local cache. Release *ret_folder with free(). */
int hub_resolve(const char *name, char **ret_folder, struct error *err);
