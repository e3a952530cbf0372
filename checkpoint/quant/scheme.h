/* The kinds of quantization that a config declares. Which of them a matrix uses, if any, shows in its own tensors. */
#pragma once

#include "checkpoint/quant/format.h"
#include "common/json_reader.h"

#define MODELOPT_FILE "hf_quant_config.json"
#define MAX_SCHEMES 16

struct scheme {
	const struct format *format;
	uint32_t block_rows, group; /* that one scale covers; 0 stands for all */
	bool has_zeros;
	bool shuffled;	     /* the groups are not runs of columns, so the format's group_index must be there */
	uint8_t zero_offset; /* added to a stored zero */

	enum rounding_kind rounding; /* of activations, as the checkpoint's authors meant it */
	uint32_t rounding_group;     /* 0 stands for all */
	bool other_rounding;	     /* they meant one that is not served */
};

struct schemes {
	struct scheme items[MAX_SCHEMES]; /* distinct */
	size_t count;
};

/* From the object that holds quantization_config, if it does. */
void schemes_read(const struct json_reader *config, struct schemes *schemes);

/* From MODELOPT_FILE. */
void schemes_read_modelopt(const struct json_reader *file, struct schemes *schemes);
