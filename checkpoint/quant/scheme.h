/* The kinds of quantization that a config declares. Which of them a matrix uses, if any, shows in its own tensors.
 * Where those fit several, the names that the config gives for each decide. */
#pragma once

#include "checkpoint/quant/format.h"
#include "common/json_reader.h"

#define MODELOPT_FILE "hf_quant_config.json"
#define GPTQ_FILE "quantize_config.json"
#define MAX_SCHEMES 32
#define OTHER_FORMAT_ADVICE "download the original model, or its FP8, NVFP4, AWQ, GPTQ or GGUF release"

struct scheme {
	const struct format *format;
	uint32_t block_rows, group; /* the rows and columns that one scale covers; 0 stands for all */
	bool has_zeros;
	bool shuffled;	     /* the groups are not runs of columns, so the format's group_index must be there */
	uint8_t zero_offset; /* added to a stored zero */
	bool zeros_borrow;   /* the writer is known to have subtracted zero_offset from whole words, and not from fields
			      */
	bool symmetric;	     /* the config says that every zero is the middle code, although it stores them */

	enum rounding_kind rounding; /* how the checkpoint's authors meant activations to be rounded */
	uint32_t rounding_group;     /* how many activations share a scale; 0 stands for all */
	bool power_of_two;	     /* as in struct rounding */
	bool other_rounding;	     /* the authors meant a rounding that moed does not have */
};

/* It starts zeroed. In `names` and `patterns`, a value is the index of a scheme, or the text that says why that scheme
 * is not served. */
struct schemes {
	struct scheme items[MAX_SCHEMES]; /* no two are equal */
	bool is_default[MAX_SCHEMES];	  /* it is declared for every module that the config does not name */
	size_t count;

	json_object *names;	       /* by the name of a module, or of its parent, or by the end of its name */
	struct name_pattern *patterns; /* regular expressions, in the config's order */
	size_t n_patterns;

	struct error unserved; /* why the default scheme, or else the first named one, is not served; its code is 0 if
				  all are */
	bool default_unserved, named_unserved;
	bool has_method;   /* a quantization_config has been read */
	bool has_modelopt; /* ModelOpt's keys have been read */
};

/* Reads the key quantization_config of the outermost object, or else of the text model's. A scheme that is not served
 * is an error here only if it covers the whole model. */
void schemes_read(const struct json_reader *top, const struct json_reader *text, struct schemes *schemes);

/* Reads the schemes of MODELOPT_FILE. */
void schemes_read_modelopt(const struct json_reader *file, struct schemes *schemes);

/* Reads a file that is a quantization_config by itself, such as GPTQ_FILE. */
void schemes_read_file(const struct json_reader *file, struct schemes *schemes);

void schemes_free(struct schemes *schemes);

/* What the config says of one module by name. Both are NULL if it does not name the module. */
struct named_scheme {
	const struct scheme *scheme;
	const char *unserved;
};

struct named_scheme schemes_lookup(const struct schemes *schemes, const char *module);

static inline bool scheme_has_input_scale(const struct scheme *scheme)
{
	return scheme->rounding == ROUNDING_E4M3_STATIC || scheme->rounding == ROUNDING_NVFP4;
}
