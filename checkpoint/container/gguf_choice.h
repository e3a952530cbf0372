/* Chooses among the GGUF files of a folder, which often holds several quantizations of one model. */
#pragma once

#include "common/error.h"

/* Looks in the folder and in its subfolders. With a tag, such as Q4_K_M, only files that have it as a word of their
 * names count. Returns 1 and sets *ret_path, which the caller frees, or returns 0 if the folder has no GGUF file. If it
 * has some, but not exactly one model fits, the error lists the choices. */
int gguf_choose(const char *folder, const char *tag, char **ret_path, struct error *err);
