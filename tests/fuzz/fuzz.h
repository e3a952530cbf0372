/* What the libFuzzer targets share. $FUZZ_CASES names the folder of conformance cases, and $TMPDIR one for scratch. */
#pragma once

#include <limits.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/error.h"

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define require(condition)                                                                                             \
	do {                                                                                                           \
		if (!(condition)) {                                                                                    \
			fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition);                                \
			abort();                                                                                       \
		}                                                                                                      \
	} while (0)

/* A refusal must say something. */
#define refused(result, err)                                                                                           \
	((result) < 0 && ({                                                                                            \
		 require((err)->code < 0 && *(err)->message);                                                          \
		 1;                                                                                                    \
	 }))

/* A folder of links to those of a case, but for one file, which reads as the latest input. */
struct replica {
	char original[PATH_MAX], folder[PATH_MAX];
};

/* Makes one for each folder that matches within the cases, in order of their names. */
size_t replicas_make(const char *pattern, const char *file, struct replica **ret);

/* Returns a path that reads as these bytes, until the next call. */
const char *input_as_file(const uint8_t *data, size_t size);
