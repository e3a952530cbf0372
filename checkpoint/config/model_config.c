#include "checkpoint/config/model_config.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "checkpoint/config/text_model.h"
#include "common/json_file.h"
#include "common/util.h"

#define DEFAULT_JITTER 0.01
#define DEFAULT_NORM_EPSILON 1e-6

static float read_positive(const struct json_reader *reader, const char *key, float fallback)
{
	return key_value(reader, key) ? (float)key_real_or(reader, key, 1 / CONFIG_MAX_REAL, CONFIG_MAX_REAL, fallback)
				      : fallback;
}

static bool read_feature(const struct json_reader *reader, struct feature feature)
{
	return feature.key ? key_boolean_or(reader, feature.key, feature.on) : feature.on;
}

static bool read_optional(const struct json_reader *reader, const struct optional_tensor *tensor)
{
	return tensor->names[0] && read_feature(reader, (struct feature){ !tensor->off, tensor->key });
}

/* ---- Sizes ---- */

static uint32_t read_expert_count(const struct json_reader *reader, const struct model_config *config)
{
	const char *const *keys = config->family.experts_keys, *found = NULL;
	uint32_t count = 0;

	for (size_t i = 0; i < FAMILY_MAX_CHOICES && keys[i]; i++) {
		if (!key_present(reader, keys[i]))
			continue;
		layer_list_reduce(reader, &config->layers, keys[i]);

		if (json_is_integer_in(key_value(reader, keys[i]), 0, 0))
			refuse(reader, -EINVAL, "%s is 0, so the model is dense; " DENSE_ADVICE, keys[i]);

		const uint32_t given = key_integer(reader, keys[i], 1, LAYER_MAX_EXPERTS);
		if (found && given != count)
			refuse(reader, -EINVAL, "%s and %s differ", found, keys[i]);
		found = keys[i];
		count = given;
	}
	return found ? count : key_integer(reader, keys[0], 1, LAYER_MAX_EXPERTS);
}

static uint32_t read_identity_experts(const struct json_reader *reader, const struct model_family *family,
				      uint32_t others)
{
	const char *key = family->identity_key;

	if (!key || (key_present(reader, key) && !key_value(reader, key)))
		return 0;
	return key_integer_or(reader, key, 0, LAYER_MAX_EXPERTS - others, family->default_identity_experts);
}

static uint32_t read_shared_width(const struct json_reader *reader, const struct shared_rule *rule, uint32_t width)
{
	if (!rule->modules[0] || (rule->optional && !key_value(reader, rule->width_key)))
		return 0;
	if (rule->width_key)
		width = key_integer(reader, rule->width_key, 0, CONFIG_MAX_DIMENSION);
	if (!rule->count_key || width == 0)
		return width;
	if (key_present(reader, rule->count_key) && !key_value(reader, rule->count_key))
		return 0;
	return width * key_integer_or(reader, rule->count_key, 0, CONFIG_MAX_DIMENSION / width, rule->default_count);
}

static void read_sizes(const struct json_reader *reader, struct model_config *config)
{
	const struct model_family *family = &config->family;
	struct layer_desc *layer = &config->layer;

	layer->hidden = key_integer(reader, family->hidden_key, 1, CONFIG_MAX_DIMENSION);
	layer->routed.count = read_expert_count(reader, config);
	layer->identity_experts = read_identity_experts(reader, family, layer->routed.count);
	layer->routed.width = key_integer(reader, family->width_key, 1, CONFIG_MAX_DIMENSION);
	layer->shared.width = read_shared_width(reader, &family->shared, layer->routed.width);
	layer->shared.count = layer->shared.width > 0;
	if (family->to_latent && key_value(reader, family->latent_key))
		layer->latent = key_integer(reader, family->latent_key, 1, CONFIG_MAX_DIMENSION);
}

/* ---- Activations ---- */

struct activation_name {
	const char *name;
	enum activation_kind kind;
};

/* transformers names the function alone: the family decides whether it is applied to a gate. */
static const struct activation_name gate_functions[] = {
	{ "silu", ACTIVATION_SWIGLU },	       { "swish", ACTIVATION_SWIGLU },
	{ "gelu", ACTIVATION_GEGLU },	       { "gelu_pytorch_tanh", ACTIVATION_GEGLU_TANH },
	{ "gelu_new", ACTIVATION_GEGLU_TANH },
};

static const struct activation_name plain_functions[] = {
	{ "relu", ACTIVATION_RELU },	      { "relu2", ACTIVATION_RELU_SQUARED },
	{ "silu", ACTIVATION_SILU },	      { "swish", ACTIVATION_SILU },
	{ "gelu", ACTIVATION_GELU },	      { "gelu_pytorch_tanh", ACTIVATION_GELU_TANH },
	{ "gelu_new", ACTIVATION_GELU_TANH }, { "linear", ACTIVATION_IDENTITY },
};

static const char *const generic_activations[] = {
	[ACTIVATION_SWIGLU] = "swiglu",	     [ACTIVATION_SWIGLU_STEP] = "swiglu_step",
	[ACTIVATION_GEGLU] = "geglu",	     [ACTIVATION_GEGLU_TANH] = "geglu_tanh",
	[ACTIVATION_GELU] = "gelu",	     [ACTIVATION_GELU_TANH] = "gelu_tanh",
	[ACTIVATION_SILU] = "silu",	     [ACTIVATION_RELU] = "relu",
	[ACTIVATION_RELU_SQUARED] = "relu2", [ACTIVATION_IDENTITY] = "identity",
};

static double read_parameter(const struct json_reader *reader, const char *key, bool used, double min, double fallback)
{
	if (!key_value(reader, key))
		return fallback;
	if (!used)
		refuse_value(reader, -EINVAL, key, "the activation has no use for it");
	return key_real_or(reader, key, min, CONFIG_MAX_REAL, fallback);
}

static struct activation read_generic_activation(const struct json_reader *reader, const char *key)
{
	enum activation_kind kind = KEY_WORD(reader, key, generic_activations, -1);
	bool swiglu = kind == ACTIVATION_SWIGLU, clamps = swiglu || kind == ACTIVATION_SWIGLU_STEP;

	return (struct activation){
		.kind = kind,
		.alpha = (float)read_parameter(reader, "swiglu_alpha", swiglu, 1 / CONFIG_MAX_REAL, 1),
		.beta = (float)read_parameter(reader, "swiglu_beta", swiglu, -CONFIG_MAX_REAL, 0),
		.limit = (float)read_parameter(reader, "swiglu_limit", clamps, 1 / CONFIG_MAX_REAL, INFINITY),
	};
}

static struct activation read_situ(const struct json_reader *reader)
{
	return (struct activation){ ACTIVATION_SITU, read_positive(reader, "activation_situ_beta", 1),
				    .limit = read_positive(reader, "activation_situ_linear_beta", INFINITY) };
}

static struct activation read_activation(const struct json_reader *reader, const struct model_family *family)
{
	struct activation activation = family->activation;
	const char *const silu[] = { "silu", "swish", activation.beta != 0 ? "swigluoai" : NULL };
	const char *key = family->activation_key;

	if (family->generic)
		return read_generic_activation(reader, key);
	if (activation.kind == ACTIVATION_SWIGLU_STEP) {
		KEY_WORD(reader, key, silu, 0);
	} else if (isfinite(activation.limit)) {
		KEY_WORD(reader, key, silu, 0);
		activation.limit = read_positive(reader, "swiglu_limit", activation.limit);
		if (activation.alpha != 1)
			activation.alpha = read_positive(reader, "swiglu_alpha", activation.alpha);
	} else if (activation_is_gated(activation.kind) && strcmp(json_text(key_value(reader, key)), "situ") == 0) {
		return read_situ(reader);
	} else if (key_present(reader, key) && activation_is_gated(activation.kind)) {
		activation.kind = gate_functions[KEY_ROW(reader, key, gate_functions, -1)].kind;
	} else if (key_present(reader, key)) {
		activation.kind = plain_functions[KEY_ROW(reader, key, plain_functions, -1)].kind;
	}
	return activation;
}

void model_config_read_limits(const struct json_reader *reader, const struct layer_list *layers, const char *key,
			      float *limits)
{
	json_object *list = key_value(reader, key);
	const bool listed = json_object_is_type(list, json_type_array);

	for (const uint32_t *number = layers->moe; number < layers->moe + layers->n_moe; number++) {
		json_object *item = listed ? json_object_array_get_idx(list, *number) : list;
		const double limit = json_object_get_double(item);

		if ((listed && *number >= json_length(list)) || !(limit >= 0 && limit <= CONFIG_MAX_REAL) ||
		    (item && !json_object_is_type(item, json_type_int) && !json_object_is_type(item, json_type_double)))
			refuse_value(reader, -EINVAL, key, "must give each layer a number from 0 to %g",
				     CONFIG_MAX_REAL);
		limits[*number] = limit > 1 / CONFIG_MAX_REAL && limit <= CONFIG_MAX_REAL ? (float)limit : INFINITY;
	}
}

/* ---- Routing ---- */

static enum router_score read_score(const struct json_reader *reader, const struct model_family *family)
{
	static const char *const names[] = {
		[ROUTER_SOFTMAX] = "softmax",
		[ROUTER_SIGMOID] = "sigmoid",
		[ROUTER_SQRT_SOFTPLUS] = "sqrtsoftplus",
		[ROUTER_SPARSE_MIXER] = "sparsemixer",
	};

	if (family->generic)
		return KEY_WORD(reader, "scoring_func", names, ROUTER_SOFTMAX);
	key_choice(reader, "scoring_func", &names[family->score], 0, 1, 0);
	return family->score;
}

static uint32_t read_top_k(const struct json_reader *reader, const struct model_family *family, uint32_t experts)
{
	uint32_t top_k = key_integer_or(reader, family->top_k_key, 1, LAYER_MAX_TOP_K, family->fixed_top_k);

	if (family->fixed_top_k && top_k != family->fixed_top_k)
		refuse_value(reader, -ENOTSUP, family->top_k_key, "this family always takes %u", family->fixed_top_k);
	if (top_k > experts)
		refuse(reader, -EINVAL, "%s is %u, but there are only %u experts", family->top_k_key, top_k, experts);
	return top_k;
}

static bool read_renormalize(const struct json_reader *reader, const struct model_family *family)
{
	const enum renormalize_rule rule = family->renormalize;
	const char *key = family->router_keys.renormalize;

	if (rule == RENORMALIZE_ALWAYS)
		return true;

	bool on = key_boolean_or(reader, key, rule == RENORMALIZE_DEFAULT_ON);
	if (on && rule == RENORMALIZE_NEVER)
		refuse(reader, -ENOTSUP, "%s is true, but this family is served only with false", key);
	return on;
}

static void read_groups(const struct json_reader *reader, const struct model_family *family, uint32_t experts,
			struct router *router)
{
	const char *groups_key = family->router_keys.groups, *top_key = family->router_keys.top_groups;
	uint32_t leaders = family->topk_methods[KEY_ROW(reader, "topk_method", family->topk_methods, 0)].group_leaders;

	router->n_groups = router->top_groups = router->group_leaders = 1;
	if (leaders == 0 || (family->default_groups == 1 && !key_value(reader, groups_key)))
		return;

	uint32_t groups = key_integer_or(reader, groups_key, 1, experts, family->default_groups);
	uint32_t top = key_integer_or(reader, top_key, 1, groups, family->default_top_groups);
	if (experts % groups != 0)
		refuse(reader, -EINVAL, "%s is %u, which does not divide the %u experts", groups_key, groups, experts);
	if (top > groups)
		refuse(reader, -EINVAL, "%s is missing, and its default of %u is over %s", top_key, top, groups_key);
	if (top >= groups) /* nothing is excluded */
		return;
	if (experts / groups < leaders)
		refuse(reader, -EINVAL, "%s is %u, which leaves fewer than %u experts in a group", groups_key, groups,
		       leaders);
	if (router->top_k > experts / groups * top)
		refuse(reader, -EINVAL, "%s is %u, but %s and %s allow only %u experts", family->top_k_key,
		       router->top_k, groups_key, top_key, experts / groups * top);
	router->n_groups = groups;
	router->top_groups = top;
	router->group_leaders = leaders;
}

void model_config_read_router(const struct json_reader *reader, struct model_config *config)
{
	const struct model_family *family = &config->family;
	struct router *router = &config->layer.router;

	router->score = read_score(reader, family);
	layer_list_reduce(reader, &config->layers, family->top_k_key);
	router->top_k = read_top_k(reader, family, layer_experts(&config->layer));
	router->renormalize = read_renormalize(reader, family) && !(family->keeps_single_weight && router->top_k == 1);
	router->renormalize_epsilon = family->renormalize_epsilon;
	router->scale =
		family->default_scale ? read_positive(reader, family->router_keys.scale, family->default_scale) : 1;
	read_groups(reader, family, layer_experts(&config->layer), router);
	config->logit_bias = read_optional(reader, &family->logit_bias);
	config->select_bias = read_optional(reader, &family->select_bias);
	if (router->score != ROUTER_SPARSE_MIXER)
		return;

	router->jitter = (float)key_real_or(reader, "router_jitter_noise", 0, CONFIG_MAX_REAL, DEFAULT_JITTER);
	if (config->select_bias || router->n_groups > 1 || config->layers.vocabulary)
		refuse_value(reader, -EINVAL, "scoring_func", "that takes no selection bias, groups or hash routing");
}

/* ---- Keys under other names ---- */

static void copy_key(const struct json_reader *reader, const char *key, json_object *value)
{
	if (!key_present(reader, key) && json_object_object_add(reader->json, key, json_object_get(value)) < 0) {
		json_object_put(value);
		refuse(reader, -ENOMEM, "%s does not fit in memory", key);
	}
}

/* Gives each key the name and the place that the family's row has for it. */
static void gather_keys(const struct json_reader *reader, const struct model_family *family)
{
	json_object *section = family->section ? json_reader_enter(reader, family->section).json : NULL;

	if (section) {
		json_object_object_foreach (section, key, value)
			copy_key(reader, key, value);
	}
	for (size_t i = 0; i < ARRAY_SIZE(family->spellings) && family->spellings[i].key; i++) {
		const struct spelling *spelling = &family->spellings[i];
		json_object *value = key_value(reader, spelling->other);

		if (!key_present(reader, spelling->other))
			continue;
		copy_key(reader, spelling->key, value);
		if (!json_object_equal(value, key_value(reader, spelling->key)))
			refuse(reader, -EINVAL, "%s and %s differ", spelling->key, spelling->other);
	}
}

static void check_fixed_keys(const struct json_reader *reader, const struct model_family *family)
{
	for (size_t i = 0; i < ARRAY_SIZE(family->fixed_keys) && family->fixed_keys[i].key; i++) {
		const struct fixed_key *fixed = &family->fixed_keys[i];
		json_object *value = key_value(reader, fixed->key);

		if (value && json_object_get_double(value) != fixed->value)
			refuse_value(reader, -ENOTSUP, fixed->key, "is served only as %s",
				     !json_object_is_type(value, json_type_boolean) ? (fixed->value ? "1" : "0")
				     : fixed->value				    ? "true"
										    : "false");
	}
}

/* ---- Files ---- */

static void read_model(const struct json_reader *reader, struct model_config *config)
{
	const struct model_family *family = &config->family;
	struct layer_desc *layer = &config->layer;

	gather_keys(reader, family);
	/* First, so that a dense model of the family is refused as such, and not for some key that it lacks. */
	layer_list_read(reader, family, &config->layers);
	check_fixed_keys(reader, family);
	read_sizes(reader, config);
	model_config_read_router(reader, config);
	layer->activation = read_activation(reader, family);
	layer->shared_limit = family->shared.unclamped ? INFINITY : 0;
	if (family->limits_key) {
		model_config_read_limits(reader, &config->layers, family->limits_key, config->limits);
		model_config_read_limits(reader, &config->layers, family->shared_limits_key, config->shared_limits);
	}
	layer->weigh_inputs = read_feature(reader, family->weigh_inputs);
	config->latent_norm = layer->latent && read_optional(reader, &family->latent_norm);
	if (family->norms.router || config->latent_norm)
		layer->norm_epsilon = (float)key_real_or(reader, "rms_norm_eps", 0, 1, DEFAULT_NORM_EPSILON);
	config->expert_bias = read_feature(reader, family->expert_bias);
	config->shared_bias = read_feature(reader, (struct feature){ config->expert_bias, family->shared.bias_key });
	config->shared_gate = layer->shared.count && read_optional(reader, &family->shared.gate);
	if (family->read_rest)
		family->read_rest(reader, config);
}

static void read_weights_file(const struct json_reader *top, struct storage *storage)
{
	const char *key = "transformers_weights", *name = json_text(key_value(top, key));

	if (key_value(top, key) && (!*name || strchr(name, '/') || strlen(name) >= sizeof storage->weights_file))
		refuse_value(top, -EINVAL, key, "must name a file of the folder");
	snprintf(storage->weights_file, sizeof storage->weights_file, "%s", name);
}

int model_config_parse(struct model_config *config, struct storage *storage, json_object *json, struct error *err)
{
	const struct json_reader top = json_reader_start(json, err);
	struct json_reader text;

	*config = (struct model_config){ 0 };

	int r = find_text_model(&top, &text, config);
	if (r < 0)
		return r;
	read_model(&text, config);
	schemes_read(&top, &text, &storage->schemes);
	read_weights_file(&top, storage);
	return err->code;
}

struct parse_target {
	struct model_config *config;
	struct storage *storage;
};

static int parse_model(void *context, json_object *json, struct error *err)
{
	const struct parse_target *target = context;

	return model_config_parse(target->config, target->storage, json, err);
}

static int parse_modelopt(void *schemes, json_object *json, struct error *err)
{
	struct json_reader reader = json_reader_start(json, err);

	schemes_read_modelopt(&reader, schemes);
	return err->code;
}

static int parse_gptq(void *schemes, json_object *json, struct error *err)
{
	struct json_reader reader = json_reader_start(json, err);

	schemes_read_file(&reader, schemes);
	return err->code;
}

/* The file may be left over beside plain weights, so a fault in it counts only once a matrix needs it. */
static void load_gptq_file(struct schemes *schemes, const char *folder)
{
	struct error fault = { 0 };

	if (json_file_parse(folder, GPTQ_FILE, parse_gptq, schemes, &fault) < 0)
		schemes->unserved = fault;
}

static int check_folder(const char *folder, struct error *err)
{
	struct stat status;

	if (stat(folder, &status) == 0 && !S_ISDIR(status.st_mode))
		return error_set(err, -ENOTDIR,
				 "%s is a file; name the folder that holds " CONFIG_FILE ", or a GGUF file", folder);
	if (folder_has(folder, CONFIG_FILE))
		return 0;
	if (folder_has(folder, "snapshots"))
		return error_set(err, -ENOENT, "%s has no " CONFIG_FILE "; name one of the folders in its snapshots/",
				 folder);
	if (folder_has(folder, "adapter_config.json"))
		return error_set(err, -ENOENT, "%s has no " CONFIG_FILE ": it holds an adapter, not a model", folder);
	return 0;
}

int model_config_load(struct model_config *config, struct storage *storage, const char *folder, struct error *err)
{
	int r = check_folder(folder, err);

	if (r == 0)
		r = json_file_parse(folder, CONFIG_FILE, parse_model, &(struct parse_target){ config, storage }, err);
	if (r == 0 && !storage->schemes.has_method && folder_has(folder, GPTQ_FILE))
		load_gptq_file(&storage->schemes, folder);
	if (r == 0 && !storage->schemes.has_modelopt && folder_has(folder, MODELOPT_FILE))
		r = json_file_parse(folder, MODELOPT_FILE, parse_modelopt, &storage->schemes, err);
	return r;
}

const size_t model_config_size = sizeof(struct model_config);

struct model_config *model_config_copy(const struct model_config *config)
{
	struct model_config *copy = malloc(sizeof *copy);

	return copy ? memcpy(copy, config, sizeof *copy) : NULL;
}

const char *model_config_family(const struct model_config *config)
{
	return config->model_type;
}

bool model_config_is_gguf(const struct model_config *config)
{
	return config->is_gguf;
}

const uint32_t *model_config_layers(const struct model_config *config, size_t *ret_count)
{
	*ret_count = config->layers.n_moe;
	return config->layers.moe;
}

uint32_t model_config_layer_count(const struct model_config *config)
{
	return config->layers.count;
}
