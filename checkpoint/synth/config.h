/* The config.json of `moectl synth`. */
#pragma once

#include <json-c/json.h>

#include "checkpoint/synth/shapes.h"

struct synth_format {
	const char *name;
	enum dtype dtype;	  /* of whatever is not quantized */
	const char *quantization; /* JSON, or NULL */
};

int synth_format_find(const char *name, const struct synth_format **ret, struct error *err);

/* Returns NULL if memory is short. */
json_object *synth_config(const struct synth_shape *shape, const struct synth_format *format, uint32_t layers);
