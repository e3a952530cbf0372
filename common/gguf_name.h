/* The names of GGUF files. A split model has the parts NAME-00001-of-0000N.gguf to NAME-0000N-of-0000N.gguf. */
#pragma once

#include <fnmatch.h>
#include <string.h>

#define GGUF_SUFFIX ".gguf"
#define GGUF_PART_TAIL_LENGTH (sizeof "00001-of-00002" GGUF_SUFFIX - 1)
#define GGUF_PART_DIGITS "[0-9][0-9][0-9][0-9][0-9]"

/* Returns where the part's number starts, or NULL if the path is not that of a part. */
static inline const char *gguf_part_tail(const char *path)
{
	return fnmatch("*-" GGUF_PART_DIGITS "-of-" GGUF_PART_DIGITS GGUF_SUFFIX, path, 0) == 0
		       ? path + strlen(path) - GGUF_PART_TAIL_LENGTH
		       : NULL;
}
