/* Checks that a header's tensors can all lie in its file, whatever the format. */
#pragma once

#include "checkpoint/safetensors.h"

/* Refuses tensors that overlap, that end past the file, or that share a name. It leaves them sorted by name. */
int layout_check(const struct file *file, struct tensor *tensors, size_t count, struct error *err);

/* Returns NULL if none of the tensors, which are sorted by name, has that name. */
const struct tensor *layout_find(const struct tensor *tensors, size_t count, const char *name);
