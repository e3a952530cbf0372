/* What config.json, or the header of a GGUF, says about a model's MoE layers. */
#pragma once

#include <limits.h>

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
	bool shared_bias, latent_norm;
	bool averages; /* the output is half the sum of the routed and the shared experts' */
	struct layer_list layers;

	/* Where they are not 0, these replace a layer's limits for its routed and its shared experts. */
	float limits[CHECKPOINT_MAX_LAYERS], shared_limits[CHECKPOINT_MAX_LAYERS];
};

/* What a folder's config says beyond struct model_config. It starts zeroed. Free its schemes whatever the result. */
struct storage {
	struct schemes schemes;
	char weights_file[NAME_MAX + 1]; /* empty unless the config names the file of the weights or of their index */
};

/* Reads the object of a config.json, and may add keys to it. An error names the key. */
int model_config_parse(struct model_config *config, struct storage *storage, json_object *json, struct error *err);

/* Reads a list with a limit for each layer into `limits`. A limit of 0 is none, as is an absent key. */
void model_config_read_limits(const struct json_reader *reader, const struct layer_list *layers, const char *key,
			      float *limits);

/* Reads the router's rules by the family's keys, once the config has the sizes and the layers. */
void model_config_read_router(const struct json_reader *reader, struct model_config *config);

/* Reads a folder's config.json, and a quantizer's own file if that is needed. An error names the file and the key. */
int model_config_load(struct model_config *config, struct storage *storage, const char *folder, struct error *err);
