/* moectl inspect --plan: what the planner chooses for a checkpoint's layers on a GPU. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "common/json.h"

/* Plans for the first GPU, or without one for an H100, with the first layer of each kind. */
int add_plan(json_object *out, struct checkpoint *checkpoint, uint32_t max_rows, struct error *err);
void print_plan(const json_object *plan);
