#include "checkpoint/lora/adapter_config.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <math.h>
#include <pcre2.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/lora/names.h"
#include "common/budget.h"
#include "common/json_reader.h"
#include "common/util.h"

#define MAX_ALPHA 1e6
#define DEFAULT_RANK 8
#define DEFAULT_ALPHA 8
#define MAX_UPLOADED_EXPRESSIONS 1024 /* Each may compile to 64 KiB. */
#define MAX_UPLOAD_MATCHING_NS (5 * NS_PER_S)
#define PLAIN_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_."

/* A key of alpha_pattern, which is a regular expression for the end of a module's name. Tools write a key for each
 * module, so every one of thousands of names meets thousands of keys. PCRE2 takes over 15 times as long for that as a
 * comparison of suffixes does, so it gets only the keys that hold more than PLAIN_CHARACTERS. One pattern of all the
 * keys is too large for PCRE2, and a hash table cannot serve, since a dot in a key matches any character. */
struct alpha_pattern {
	const char *text;
	size_t length;
	pcre2_code *code; /* NULL if it is plain */
	double alpha;
};

/* These are read here, or matter only to training, or show in the tensors. Any other key must be off. */
static const char *const known_keys[] = {
	"alpha_pattern",
	"astra_config",
	"auto_mapping",
	"base_model_name_or_path",
	"bias",
	"corda_config",
	"ensure_weight_tying",
	"eva_config",
	"exclude_modules",
	"fan_in_fan_out",
	"inference_mode",
	"init_lora_weights",
	"layers_pattern",
	"layers_to_transform",
	"loftq_config",
	"lora_B_layout",
	"lora_alpha",
	"lora_dropout",
	"lora_ga_config",
	"megatron_core",
	"peft_type",
	"peft_version",
	"qalora_group_size",
	"r",
	"rank_pattern",
	"revision",
	"runtime_config",
	"target_modules",
	"target_parameters",
	"task_type",
	"unsloth_fused_expert_lora",
	"use_rslora",
	"velora_config",
};

/* As Python's bool(). */
static bool is_on(json_object *value)
{
	if (json_object_is_type(value, json_type_object))
		return json_object_object_length(value) > 0;
	return json_length(value) > 0 || json_object_get_boolean(value);
}

/* These options of PEFT's change what an adapter computes. */
static const char *const variant_keys[] = {
	"alora_invocation_tokens",
	"arrow_config",
	"kasa_config",
	"layer_replication",
	"lora_bias",
	"megatron_config",
	"modules_to_save",
	"monteclora_config",
	"trainable_token_indices",
	"use_bdlora",
	"use_dora",
	"use_qalora",
};

static bool is_among(const char *key, const char *const *keys, size_t count)
{
	for (size_t i = 0; i < count; i++)
		if (strcmp(keys[i], key) == 0)
			return true;
	return false;
}

static void refuse_variants(const struct json_reader *reader)
{
	json_object_object_foreach (reader->json, key, value) {
		if (!is_on(value) || is_among(key, known_keys, ARRAY_SIZE(known_keys)))
			continue;
		if (is_among(key, variant_keys, ARRAY_SIZE(variant_keys)))
			refuse_value(reader, -ENOTSUP, key,
				     "only plain LoRA and rsLoRA are served; merge this adapter into its model");
		refuse_value(reader, -ENOTSUP, key,
			     "this key is unknown to moed, and could change the result; if it does not, remove it from "
			     "the file");
	}
}

/* ---- The order of B's columns in a fused adapter ---- */

static bool read_grouped(const struct json_reader *reader, bool fallback)
{
	static const char *const layouts[] = { "rank_major", "grouped_by_expert" };

	return key_value(reader, "lora_B_layout") ? KEY_WORD(reader, "lora_B_layout", layouts, -1) : fallback;
}

static void read_declared_layouts(const struct json_reader *reader, struct adapter_config *config)
{
	static const char *const grouped[] = { "grouped_by_expert" };
	const struct json_reader detail = json_reader_enter(reader, "unsloth_fused_expert_lora");
	const struct json_reader parameters = json_reader_enter(&detail, "parameters");
	const struct json_reader gate_up = json_reader_enter(&parameters, "gate_up_proj");
	const struct json_reader down = json_reader_enter(&parameters, "down_proj");

	KEY_WORD(&detail, "lora_A_layout", grouped, 0);
	config->grouped_gate_up =
		read_grouped(&gate_up, read_grouped(&detail, read_grouped(reader, config->grouped_gate_up)));
	config->grouped_down = read_grouped(&down, read_grouped(&detail, read_grouped(reader, config->grouped_down)));
}

/* Unsloth kept each expert's columns together until September 2026, and marked its files only as its own. Since then it
 * names the layout, at the top and in auto_mapping. */
static void read_layouts(const struct json_reader *reader, struct adapter_config *config)
{
	const struct json_reader mapping = json_reader_enter(reader, "auto_mapping");

	config->grouped_gate_up = config->grouped_down = is_on(key_value(&mapping, "unsloth_fixed"));
	read_declared_layouts(&mapping, config);
	read_declared_layouts(reader, config);
}

/* ---- The file ---- */

/* The other ways, such as PiSSA, also change the base model when PEFT loads the adapter. */
static void check_initialization(const struct json_reader *reader)
{
	static const char *const harmless[] = { "gaussian", "eva", "mica", "nora", "orthogonal" };

	if (json_object_is_type(key_value(reader, "init_lora_weights"), json_type_string))
		KEY_WORD(reader, "init_lora_weights", harmless, -1);
}

static int compile(struct alpha_pattern *pattern, const char *text)
{
	PCRE2_SIZE offset;
	char *whole;
	int fault;

	pattern->text = text;
	pattern->length = strlen(text);
	if (!text[strspn(text, PLAIN_CHARACTERS)])
		return 0;
	if (asprintf(&whole, "(*LIMIT_HEAP=20000)(.*\\.)?(%s)$", text) < 0)
		return -ENOMEM;
	pattern->code = pcre2_compile((PCRE2_SPTR)whole, PCRE2_ZERO_TERMINATED, PCRE2_ANCHORED, &fault, &offset, NULL);
	free(whole);
	return pattern->code ? 0 : -EINVAL;
}

static void read_patterns(const struct json_reader *top, struct adapter_config *config)
{
	struct json_reader reader = json_reader_enter(top, "alpha_pattern");
	size_t n_expressions = 0;

	if (!is_on(reader.json))
		return;
	config->patterns = calloc(json_object_object_length(reader.json), sizeof *config->patterns);
	if (!config->patterns) {
		refuse(top, -ENOMEM, "alpha_pattern does not fit in memory");
		return;
	}
	json_object_object_foreach (reader.json, key, value) {
		struct alpha_pattern *pattern = &config->patterns[config->n_patterns++];
		int r = value ? compile(pattern, key) : 0;

		pattern->alpha = key_real_or(&reader, key, 0, MAX_ALPHA, NAN);
		if (r < 0)
			refuse(&reader, r, "%s cannot be compiled as a regular expression", key);
		if (adapter_wrapper_in(key))
			refuse(&reader, -ENOTSUP,
			       "%s names the wrapper %s, which is no part of the model; remove that word", key,
			       adapter_wrapper_in(key));
		n_expressions += pattern->code != NULL;
		if (config->match_until_ns && n_expressions > MAX_UPLOADED_EXPRESSIONS) {
			refuse(top, -E2BIG, "alpha_pattern has over %d regular expressions", MAX_UPLOADED_EXPRESSIONS);
			return;
		}
	}
}

static uint64_t read_version(const struct json_reader *reader)
{
	char *text = (char *)json_text(key_value(reader, "peft_version"));
	uint64_t parts[3] = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++) {
		parts[i] = strtoul(text, &text, 10);
		text += *text == '.';
	}
	return PEFT_VERSION(parts[0], parts[1], parts[2]);
}

static int parse(void *context, json_object *json, struct error *err)
{
	static const char *const lora[] = { "LORA" }, *const none[] = { "none" };
	struct adapter_config *config = context;
	struct json_reader reader = json_reader_start(json, err);

	KEY_WORD(&reader, "peft_type", lora, -1);
	KEY_WORD(&reader, "bias", none, 0);
	check_initialization(&reader);
	refuse_variants(&reader);
	if (!is_on(key_value(&reader, "rank_pattern")))
		config->rank = key_integer_or(&reader, "r", 1, UINT32_MAX, DEFAULT_RANK);
	config->alpha = key_real_or(&reader, "lora_alpha", 0, MAX_ALPHA, DEFAULT_ALPHA);
	config->rslora = key_boolean_or(&reader, "use_rslora", false);
	config->peft_version = read_version(&reader);
	config->json = json_object_get(json);
	read_layouts(&reader, config);
	read_patterns(&reader, config);
	return err->code;
}

int adapter_config_load(struct adapter_config *config, const char *folder, struct error *err)
{
	return json_file_parse(folder, ADAPTER_CONFIG_FILE, parse, config, err);
}

int adapter_config_load_upload(struct adapter_config *config, struct file_upload upload, struct error *err)
{
	json_object *json = NULL;
	struct file file;

	config->match_until_ns = thread_ns() + MAX_UPLOAD_MATCHING_NS;

	int r = file_open_upload(&file, ADAPTER_CONFIG_FILE, upload, err);
	if (r == 0)
		r = json_file_read(&file, &json, err);
	if (r == 0 && (r = parse(config, json, err)) < 0)
		error_prefix(err, ADAPTER_CONFIG_FILE);
	json_object_put(json);
	file_close(&file);
	return r;
}

void adapter_config_free(struct adapter_config *config)
{
	for (size_t i = 0; i < config->n_patterns; i++)
		pcre2_code_free(config->patterns[i].code);
	free(config->patterns);
	json_object_put(config->json);
}

/* Whether the name is the tail, or ends with a dot and the tail. With `wild`, a dot in the tail is any character. */
static bool ends_with(const char *name, size_t name_length, const char *tail, size_t length, bool wild)
{
	if (length > name_length || (length < name_length && name[name_length - length - 1] != '.'))
		return false;
	for (name += name_length - length; *tail; name++, tail++)
		if (*name != *tail && !(wild && *tail == '.'))
			return false;
	return true;
}

bool adapter_targets(const struct adapter_config *config, const char *parameter)
{
	json_object *targets = json_object_object_get(config->json, "target_parameters");

	for (size_t i = 0; i < json_length(targets); i++) {
		const char *target = json_text(json_object_array_get_idx(targets, i));

		if (ends_with(parameter, strlen(parameter), target, strlen(target), false))
			return true;
	}
	return false;
}

/* Returns 1 for a match, and 0 for none. */
static int match(const struct alpha_pattern *pattern, const char *name, size_t length, struct error *err)
{
	if (!pattern->code)
		return ends_with(name, length, pattern->text, pattern->length, true);

	pcre2_match_data *data = pcre2_match_data_create(1, NULL);
	if (!data)
		return error_no_memory(err);
	int r = pcre2_match(pattern->code, (PCRE2_SPTR)name, length, 0, 0, data, NULL);
	pcre2_match_data_free(data);
	if (r < 0 && r != PCRE2_ERROR_NOMATCH)
		return error_set(err, -EINVAL, ADAPTER_CONFIG_FILE ": alpha_pattern.%s is too costly to match",
				 pattern->text);
	return r >= 0;
}

int adapter_factor(const struct adapter_config *config, const char *name, uint32_t rank, float *ret, struct error *err)
{
	size_t length = strlen(name);
	double alpha = config->alpha;
	int r = 0;

	for (size_t i = 0; r == 0 && i < config->n_patterns; i++) {
		if (config->match_until_ns && (i == 0 || config->patterns[i].code) &&
		    thread_ns() > config->match_until_ns)
			return error_set(err, -E2BIG, ADAPTER_CONFIG_FILE ": alpha_pattern takes too long to match");
		if ((r = match(&config->patterns[i], name, length, err)) > 0)
			alpha = config->patterns[i].alpha;
	}
	*ret = (float)(alpha / (config->rslora ? sqrt(rank) : rank));
	return MIN(r, 0);
}
