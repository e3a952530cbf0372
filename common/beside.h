/* Finds the files that are installed in the folder of a library. */
#pragma once

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

/* `inside` is any address in the library. */
static inline void path_beside_library(const void *inside, const char *name, char ret[PATH_MAX])
{
	Dl_info info;
	const char *library = dladdr(inside, &info) ? info.dli_fname : "";

	snprintf(ret, PATH_MAX, "%.*s%s", (int)(basename(library) - library), library, name);
}
