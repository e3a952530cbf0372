/* What config.json, or the header of a GGUF, says about a model's MoE layers. */
#pragma once

#include "checkpoint/config/family.h"
#include "checkpoint/config/layer_list.h"
#include "checkpoint/quant/scheme.h"

#define CONFIG_FILE "config.json"
#define CONFIG_MAX_DIMENSION (1 << 20) /* the limit on the hidden size and on an expert's width */
#define CONFIG_MAX_REAL 1e6 /* the limit on a scale or a clamp: far above any in use, and far below overflow */

struct model_config {
	char model_type[32]; /* as the config spells it; for a GGUF, GGUF_FAMILY_PREFIX and the architecture */
	bool is_gguf;	     /* If so, the family has the names of tensors and keys that GGUF uses. */
	struct model_family family;
	struct layer_desc layer; /* common to every MoE layer: sizes and rules, but no weights */
	bool logit_bias, select_bias, expert_bias, shared_gate; /* which of the family's optional tensors there are */
	struct layer_list layers;
	struct schemes schemes;
};

/* Reads the object of a config.json. An error names the key. */
int model_config_parse(struct model_config *config, json_object *json, struct error *err);

/* Reads the router's rules by the family's keys, once the config has the sizes and the layers. */
void model_config_read_router(const struct json_reader *reader, struct model_config *config);

/* Reads a folder's config.json, and ModelOpt's own file if config.json names no quantization. An error names the file
 * and the key. */
int model_config_load(struct model_config *config, const char *folder, struct error *err);
