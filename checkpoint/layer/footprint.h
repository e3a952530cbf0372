/* Summarizes a layer description for people: its formats, and the memory that it will take. */
#pragma once

#include "checkpoint/checkpoint.h"

/* Returns the name that checkpoint_layer.format documents. */
const char *experts_format(const struct experts *experts);
