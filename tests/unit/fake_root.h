/* A folder of made-up files of the kernel's, for functions that take a `root`. */
#pragma once

#include <check.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "tests/support/synth.h"

static char root[] = "/tmp/moed-machine-XXXXXX";

/* Writes a file, and makes the folders above it. */
static inline void put(const char *name, const char *text)
{
	char path[PATH_MAX];

	snprintf(path, sizeof path, "%s/%s", root, name);
	for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = '\0';
		mkdir(path, 0700);
	}

	FILE *file = fopen(path, "w");
	ck_assert(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static inline void make_root(void)
{
	ck_assert_ptr_nonnull(mkdtemp(root));
}

static inline void remove_root(void)
{
	test_remove_folder(root);
}
