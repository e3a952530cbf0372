/* The CPU back end, for a given family of kernels. select.c chooses the family. */
#pragma once

#include "kernels/backend.h"
#include "kernels/cpu/family.h"

/* This ignores the options `isa` and `self_check`. */
int cpu_backend_open_with(const struct family *family, const struct backend_options *options, struct backend **ret,
			  struct error *err);
