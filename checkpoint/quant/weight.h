/* A weight as a family names it, and the shapes of the tensors that hold it, plain or under a scheme. */
#pragma once

#include "checkpoint/quant/scheme.h"
#include "checkpoint/safetensors.h"

struct weight {
	struct tensor_name name;
	uint32_t stacked; /* how many matrices lie along a leading axis; 0 if there is no such axis */
	uint32_t rows, cols;
	bool transposed;
	bool flat;	/* The matrices have no axis of their own, and follow one another along the first. */
	bool as_floats; /* If it is quantized, its values will be used in F32, on inputs that are not rounded. */
};

/* How a tensor holds [rows][cols] elements of each matrix. */
struct weight_extent {
	uint32_t rows, cols;
	bool transposed;
	struct tensor_shape shape;
};

/* These say how a weight's values, scales and zeros are stored. `scheme` is NULL for a weight of floats. */
struct weight_extent weight_values(const struct weight *weight, const struct scheme *scheme);
struct weight_extent weight_scales(const struct weight *weight, const struct scheme *scheme);
struct weight_extent weight_zeros(const struct weight *weight, const struct scheme *scheme);

/* Returns how many columns share a scale. */
uint32_t weight_group(const struct weight *weight, const struct scheme *scheme);
