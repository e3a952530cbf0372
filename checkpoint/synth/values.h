/* A list of tensors that are filled with random values while they are written. */
#pragma once

#include <json-c/json.h>

#include "checkpoint/container/gguf_types.h"
#include "checkpoint/safetensors.h"

#define SCALE_SPREAD 0.15f /* the standard deviation of random scales, relative to their mean */

/* What a tensor holds. */
struct values {
	const char *type; /* as safetensors spells it */

	float centre, deviation; /* floats are uniform, with this mean and standard deviation */
	uint32_t base, mask;	 /* other types are base + (random bits & mask) */

	/* Unless this is 0, element i of n is the group (i * stride % n) / group. */
	uint32_t group, stride;

	/* Unless this is NULL, the tensor is blocks of random codes, and the fields above describe their scales. */
	const struct gguf_type *blocks;
	float offset_ratio; /* of a block's stored offset to its scale */
};

struct tensor_plan;

/* Returns NULL if memory is short. A tensor's values depend on the seed and on its place in the list. */
struct tensor_plan *tensor_plan_new(uint64_t seed);
void tensor_plan_free(struct tensor_plan *plan);

int tensor_plan_add(struct tensor_plan *plan, const char *name, struct tensor_shape shape, struct values values,
		    struct error *err);

/* Writes a GGUF with those keys, or safetensors if they are NULL. */
int tensor_plan_write(const struct tensor_plan *plan, const char *path, json_object *keys, uint64_t *ret_bytes,
		      struct error *err);

/* Describes blocks whose weights have a mean of about 0, and about that standard deviation. */
struct values block_values(const struct gguf_type *type, float deviation);
