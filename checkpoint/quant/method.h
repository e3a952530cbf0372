/* What the readers of each exporter's quantization_config share. */
#pragma once

#include "checkpoint/quant/scheme.h"

#define FP8_GROUP 128
#define MX_GROUP 32
#define NVFP4_GROUP 16

/* One scheme as it is being read. A key that `keys` refuses makes only this scheme unserved, and not the model. */
struct declaration {
	struct json_reader keys;
	struct scheme scheme;
	struct error refusal;
	struct error *err; /* the config's own */
};

void declaration_start(struct declaration *declaration, const struct json_reader *reader);

/* Each of these adds the scheme, and says what it is for. A declaration may go through several. */
void declare_default(struct schemes *schemes, const struct declaration *declaration);
void declare_for_name(struct schemes *schemes, const struct declaration *declaration, const char *module);
void declare_for_pattern(struct schemes *schemes, const struct declaration *declaration, const char *pattern,
			 bool anchored);

/* Compares a key's text in any letter case. */
bool key_holds(const struct json_reader *reader, const char *key, const char *word);

/* Refuses a key that has any other value than the word or null. */
void key_require(const struct json_reader *reader, const char *key, const char *word);

/* Reads group_size, where -1 gives 0. */
uint32_t read_group(const struct json_reader *reader, uint32_t fallback);
void read_block(const struct json_reader *reader, const char *key, struct scheme *scheme);

/* Reads activation_scheme and scale_fmt, for a scheme that has its group. */
void read_fp8_activations(const struct json_reader *reader, struct scheme *scheme);

/* Returns whether the key says 8 bits, and not 4. */
bool read_wide(const struct json_reader *reader, const char *key);

bool has_members(json_object *object);

/* `config` is the object that holds the quantization_config which `reader` reads. */
typedef void method_reader(const struct json_reader *config, const struct json_reader *reader, struct schemes *schemes);
method_reader read_auto_round, read_awq, read_compressed_tensors, read_gptq, read_gptqmodel_fp8, read_modelopt;
