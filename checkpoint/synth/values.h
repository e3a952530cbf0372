/* A list of tensors that are filled with random values while they are written. */
#pragma once

#include "checkpoint/safetensors.h"

/* What a tensor holds. */
struct values {
	const char *type; /* as safetensors spells it */

	float centre, deviation; /* floats are uniform, with this mean and standard deviation */
	uint32_t base, mask;	 /* other types are base + (random bits & mask) */

	/* Unless this is 0, element i of n is the group (i * stride % n) / group. */
	uint32_t group, stride;
};

struct tensor_plan;

/* Returns NULL if memory is short. A tensor's values depend on the seed and on its place in the list. */
struct tensor_plan *tensor_plan_new(uint64_t seed);
void tensor_plan_free(struct tensor_plan *plan);

int tensor_plan_add(struct tensor_plan *plan, const char *name, struct tensor_shape shape, struct values values,
		    struct error *err);
int tensor_plan_write(const struct tensor_plan *plan, const char *path, uint64_t *ret_bytes, struct error *err);
