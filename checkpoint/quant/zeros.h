/* What stored zero points mean. GPTQ's first format stores each less 1, and its writers differ in what becomes of a 0.
 */
#pragma once

#include "checkpoint/quant/matrix.h"

/* Adds the scheme's zero_offset back to `count` lines of `n_words` packed words. */
int zeros_restore(const struct matrix *matrix, struct lines words, size_t count, size_t n_words, struct error *err);
