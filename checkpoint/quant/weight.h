/* A weight as a family names it, and the shapes of the tensors that hold it, plain or under a scheme. */
#pragma once

#include "checkpoint/quant/scheme.h"
#include "checkpoint/safetensors.h"

struct weight {
	struct tensor_name name;
	uint32_t stacked; /* how many matrices lie along a leading axis; 0 if there is no such axis */
	uint32_t rows, cols;
	bool transposed;
};

/* How a tensor holds [rows][cols] elements of each matrix. */
struct extent {
	uint32_t rows, cols;
	bool transposed;
	struct shape shape;
};

/* `scheme` is NULL for floats. */
struct extent weight_values(const struct weight *weight, const struct scheme *scheme);
struct extent weight_scales(const struct weight *weight, const struct scheme *scheme);
struct extent weight_zeros(const struct weight *weight, const struct scheme *scheme);

/* How many columns share a scale. */
uint32_t weight_group(const struct weight *weight, const struct scheme *scheme);
