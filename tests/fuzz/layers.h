/* Loads a checkpoint's first MoE layers into a CPU back end. Each step must succeed, or be refused with a message. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "tests/fuzz/fuzz.h"

void layers_start(void);
void layers_load(const char *name, enum layer_mode mode);
