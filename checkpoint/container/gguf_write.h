/* Writes one GGUF file. */
#pragma once

#include <json-c/json.h>

#include "checkpoint/safetensors.h"

/* `keys` is an object of strings, booleans, integers and reals. The last two are written as U32 and F32. A failure
 * leaves no partial file behind. */
int gguf_write(const char *path, json_object *keys, const struct tensor_out *tensors, size_t count, tensor_fill *fill,
	       struct error *err);
