/* Checkpoints whose every element is known. Names and layouts are spelled out here, apart from the loader's table. */
#pragma once

#include <json-c/json.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/safetensors.h"
#include "tests/checkpoint/scratch.h"

#define FOLDER "model"

enum form {
	FORM_QWEN3,
	FORM_QWEN3_FUSED,
	FORM_QWEN2,
	FORM_OLMOE,
	FORM_MIXTRAL,
	FORM_MIXTRAL_FUSED,
	FORM_GRANITE,
	FORM_GRANITE_FUSED,
	FORM_DEEPSEEK_V2,
	FORM_DEEPSEEK_V3,
	FORM_DEEPSEEK_V3_FUSED,
	FORM_GLM4,
	FORM_GPT_OSS,
	N_FORMS,
};

struct sizes {
	uint32_t hidden, width, experts, layers;
};
#define SMALL ((struct sizes){ .hidden = 19, .width = 13, .experts = 8, .layers = 1 })

struct fixture {
	enum form form;
	struct sizes sizes;
	enum dtype dtype;
	json_object *config; /* K is 2, and a shared expert is twice as wide as the others */
	struct tensor_out *tensors;
	size_t count, capacity;
};

/* In memory only, to be changed at will before it is saved. */
struct fixture fixture_make(enum form form, struct sizes sizes, enum dtype dtype);

/* Sets the keys of a JSON object, in which ' stands for ". The value 'absent' removes a key. */
void fixture_configure(struct fixture *fixture, const char *patch);

/* Adds or replaces a tensor, with zeros. */
void fixture_put(struct fixture *fixture, const char *name, enum dtype dtype, struct tensor_shape shape);
void fixture_drop(struct fixture *fixture, const char *name);
struct tensor_out *fixture_find(const struct fixture *fixture, const char *name);

/* Writes FOLDER, with the tensors in one file or dealt in turn to "shard-N.safetensors". Frees the fixture's memory. */
void fixture_save(struct fixture *fixture, uint32_t shards);

/* Asserts that a layer reads back as it was made, whole and in pieces. */
void fixture_verify(const struct fixture *fixture, uint32_t number, const struct layer_desc *desc);

/* Opens a folder and each of its layers, and closes them again. */
int open_all(const char *folder, struct error *err);

/* Opens one layer for the time of a test. */
struct opened {
	struct checkpoint *checkpoint;
	struct checkpoint_layer *layer;
};
struct opened open_layer(const char *folder, uint32_t number);
void close_layer(struct opened opened);
