/* Describes a checkpoint's layers on several threads, since a large one has hundreds of thousands of samples. */
#pragma once

#include "checkpoint/checkpoint.h"
#include "common/json.h"

/* Adds an object for each MoE layer to the array. An error is that of the first layer that fails. */
int add_layers(json_object *array, struct checkpoint *checkpoint, struct error *err);
