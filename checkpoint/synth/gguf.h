/* What `moectl synth` needs to write a GGUF: the types of the matrices, and the keys. */
#pragma once

#include "checkpoint/config/model_config.h"
#include "checkpoint/container/gguf_types.h"

/* One type, or a mix of types with a name of llama.cpp's, such as Q4_K_M. */
struct gguf_mix {
	const char *name, *type;
	const char *larger_type; /* of the down matrices of every other layer; NULL unless this is a mix */
};

int gguf_mix_find(const char *name, struct gguf_mix *ret, struct error *err);

/* Chooses the type of an expert's matrix that has `cols` columns. */
int gguf_mix_choose(const struct gguf_mix *mix, uint32_t layer, enum role role, uint32_t cols,
		    const struct gguf_type **ret, struct error *err);

/* Gives the config's family GGUF's names, and adds to `keys` those that describe the config. */
int gguf_convert_config(struct model_config *config, json_object *keys, struct error *err);
