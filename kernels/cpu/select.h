/* Chooses the family of kernels, and proves it right on this processor before it serves. */
#pragma once

#include "kernels/cpu/family.h"

/* Finds the first of the families that computes a small layer as the last does, and logs a warning for each one that it
 * passes over. */
int family_first_right(const struct family *families, size_t n, const struct family **ret, struct error *err);
