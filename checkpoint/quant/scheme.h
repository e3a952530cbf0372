/* The kinds of quantization that a config declares. Which of them a matrix uses, if any, shows in its own tensors. */
#pragma once

#include "checkpoint/quant/format.h"
#include "common/json_reader.h"

#define MODELOPT_FILE "hf_quant_config.json"
#define MAX_SCHEMES 16

struct scheme {
	const struct format *format;
	uint32_t block_rows, group; /* the rows and columns that one scale covers; 0 stands for all */
	bool has_zeros;
	bool shuffled;	     /* the groups are not runs of columns, so the format's group_index must be there */
	uint8_t zero_offset; /* added to a stored zero */

	enum rounding_kind rounding; /* how the checkpoint's authors meant activations to be rounded */
	uint32_t rounding_group;     /* how many activations share a scale; 0 stands for all */
	bool other_rounding;	     /* the authors meant a rounding that moed does not have */
};

struct schemes {
	struct scheme items[MAX_SCHEMES]; /* no two are equal */
	size_t count;
};

/* Reads the schemes under the key quantization_config, if the object has one. */
void schemes_read(const struct json_reader *config, struct schemes *schemes);

/* Reads the schemes of MODELOPT_FILE. */
void schemes_read_modelopt(const struct json_reader *file, struct schemes *schemes);
