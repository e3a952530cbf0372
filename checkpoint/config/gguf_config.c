#include "checkpoint/config/gguf_config.h"

#include <math.h>
#include <stdio.h>

#include "checkpoint/config/architecture.h"
#include "common/util.h"

const uint32_t gguf_gating_functions[] = { [ROUTER_SOFTMAX] = 1, [ROUTER_SIGMOID] = 2, [ROUTER_SQRT_SOFTPLUS] = 4 };

/* Keys that llama.cpp can do without are missing from many files, so the tensors decide which layers have experts,
 * how wide those are, and which optional parts they have. */
struct reader {
	struct json_reader keys; /* the architecture's own */
	struct tensor_list tensors;
	struct model_config *config;
};

static const struct tensor *find_tensor(const struct reader *reader, uint32_t layer, const char *name)
{
	return name ? tensors_find(reader->tensors, tensor_name("blk.%u.%s", layer, name).text) : NULL;
}

/* Looks in the last MoE layer, since the first few may be hash-routed. Every layer is held to it when it is opened. */
static const struct tensor *find_typical(const struct reader *reader, const char *name)
{
	const struct layer_list *layers = &reader->config->layers;

	return find_tensor(reader, layers->moe[layers->n_moe - 1], name);
}

/* ---- Layers ---- */

/* The layers for multi-token prediction come last, and are left out as they are for config.json. */
static void find_layers(const struct reader *reader)
{
	struct layer_list *list = &reader->config->layers;
	const uint32_t blocks = key_integer(&reader->keys, "block_count", 1, CHECKPOINT_MAX_LAYERS);

	list->count = list->first_decoder =
		blocks - key_integer_or(&reader->keys, "nextn_predict_layers", 0, blocks, 0);
	for (uint32_t number = 0; number < list->count; number++) {
		if (find_tensor(reader, number, "ffn_gate_inp.weight") ||
		    find_tensor(reader, number, "ffn_down_exps.weight")) {
			list->kinds[number] = LAYER_ROUTED;
			list->moe[list->n_moe++] = number;
		}
	}
}

/* Returns the length of an axis, counted from the last. A tensor that is absent gives 0. */
static uint32_t read_length(const struct reader *reader, const struct tensor *tensor, uint32_t axis, uint32_t max)
{
	if (!tensor)
		return 0;

	const uint64_t length = axis < tensor->shape.rank ? tensor->shape.dims[tensor->shape.rank - 1 - axis] : 1;
	if (length >= 1 && length <= max)
		return (uint32_t)length;
	if (reader->keys.err->code == 0)
		error_format(reader->keys.err, -EINVAL, "tensor %s has shape %s, but that size must be from 1 to %u",
			     tensor->name, shape_show(&tensor->shape).text, max);
	return 1;
}

static void mark_hashed(const struct reader *reader)
{
	struct layer_list *list = &reader->config->layers;

	for (const uint32_t *number = list->moe; number < list->moe + list->n_moe; number++) {
		const struct tensor *table = find_tensor(reader, *number, reader->config->family.token_experts);

		if (table) {
			list->kinds[*number] = LAYER_HASHED;
			list->vocabulary = read_length(reader, table, 1, CONFIG_MAX_VOCABULARY);
		}
	}
}

/* ---- Keys ---- */

/* llama.cpp takes a zero in such a key for its absence. */
static void drop_zero(const struct reader *reader, const char *key)
{
	json_object *value = key_value(&reader->keys, key);

	if ((json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double)) &&
	    json_object_get_double(value) == 0)
		json_object_object_del(reader->keys.json, key);
}

static enum router_score read_score(const struct reader *reader, enum router_score fallback)
{
	const uint32_t function = key_integer_or(&reader->keys, "expert_gating_func", 0, UINT32_MAX, 0);

	if (function == 0)
		return fallback;
	for (enum router_score score = 0; score < ARRAY_SIZE(gguf_gating_functions); score++)
		if (gguf_gating_functions[score] == function)
			return score;
	refuse_value(&reader->keys, -ENOTSUP, "expert_gating_func",
		     "is served only as 1 (softmax), 2 (sigmoid) or 4 (the square root of softplus)");
	return fallback;
}

static void read_router(const struct reader *reader)
{
	struct model_family *family = &reader->config->family;

	drop_zero(reader, family->router_keys.scale);
	drop_zero(reader, family->router_keys.groups);
	drop_zero(reader, family->router_keys.top_groups);
	family->select_bias.off = !find_typical(reader, family->select_bias.names[0]) &&
				  !find_typical(reader, family->select_bias.names[1]);
	model_config_read_router(&reader->keys, reader->config);
}

/* A file's clamps replace the family's. Where it has one only for the routed experts, the family says whether the
 * shared expert follows them. */
static void read_activation(const struct reader *reader)
{
	struct model_config *config = reader->config;
	const struct model_family *family = &config->family;
	struct activation *activation = &config->layer.activation;

	*activation = family->activation;
	if (key_present(&reader->keys, "activation.situ_beta")) {
		activation->kind = ACTIVATION_SITU;
		activation->alpha = (float)key_real_or(&reader->keys, "activation.situ_beta", 1 / CONFIG_MAX_REAL,
						       CONFIG_MAX_REAL, NAN);
		model_config_read_limits(&reader->keys, &config->layers, "activation.situ_linear_beta", config->limits);
	}
	if (isinf(activation->limit) && activation->kind != ACTIVATION_SWIGLU_STEP)
		return;
	if (family->shared.unclamped || activation->kind == ACTIVATION_SWIGLU_STEP)
		config->layer.shared_limit = INFINITY;
	if (key_present(&reader->keys, "swiglu_clamp_exp"))
		model_config_read_limits(&reader->keys, &config->layers, "swiglu_clamp_exp", config->limits);
	if (key_present(&reader->keys, "swiglu_clamp_shexp"))
		model_config_read_limits(&reader->keys, &config->layers, "swiglu_clamp_shexp", config->shared_limits);
}

static void read_sizes(const struct reader *reader)
{
	const struct model_family *family = &reader->config->family;
	struct layer_desc *layer = &reader->config->layer;

	layer->hidden = key_integer(&reader->keys, family->hidden_key, 1, CONFIG_MAX_DIMENSION);
	layer->routed.count = key_integer(&reader->keys, family->experts_keys[0], 1, LAYER_MAX_EXPERTS);
	layer->routed.width =
		read_length(reader, find_typical(reader, family->layouts[0]->down), 0, CONFIG_MAX_DIMENSION);
	layer->shared.width =
		read_length(reader, find_typical(reader, family->shared.layouts[0]->down), 0, CONFIG_MAX_DIMENSION);
	layer->shared.count = layer->shared.width > 0;
	layer->latent = read_length(reader, find_typical(reader, family->from_latent), 0, CONFIG_MAX_DIMENSION);
}

/* ---- The model ---- */

static const char *choose_model_type(const struct reader *reader, const struct architecture *architecture)
{
	if (!architecture->unbiased_model_type || find_typical(reader, "exp_probs_b.bias"))
		return architecture->model_type;
	if (key_boolean_or(&reader->keys, "expert_weights_norm", false))
		return architecture->unbiased_renormalized_model_type;
	return architecture->unbiased_model_type;
}

static int read_family(const struct reader *reader, const char *name, struct error *err)
{
	struct model_config *config = reader->config;
	const struct architecture *architecture;

	int r = architecture_find(name, &architecture, err);
	if (r < 0)
		return r;
	r = family_find(choose_model_type(reader, architecture), &config->family, err);
	if (r < 0)
		return r;
	architecture_rename(architecture, &config->family);
	config->family.score = read_score(reader, config->family.score);
	if (architecture->renormalizes_softmax && config->family.score == ROUTER_SOFTMAX)
		config->family.renormalize = RENORMALIZE_ALWAYS;
	config->averages = architecture->averages && find_typical(reader, config->family.shared.layouts[0]->down);
	snprintf(config->model_type, sizeof config->model_type, GGUF_FAMILY_PREFIX "%s", architecture->name);
	return 0;
}

static int read_rules(const struct reader *reader, struct error *err)
{
	struct model_config *config = reader->config;
	const struct model_family *family = &config->family;
	struct layer_desc *layer = &config->layer;

	if (!find_typical(reader, family->layouts[0]->down))
		return error_set(err, -ENOENT,
				 "layer %u has a router but no tensor %s; if the file has a tensor for each expert, as "
				 "those from before April 2024 do, choose a newer one",
				 config->layers.moe[config->layers.n_moe - 1], family->layouts[0]->down);
	mark_hashed(reader);
	read_sizes(reader);
	read_router(reader);
	read_activation(reader);
	layer->weigh_inputs = family->weigh_inputs.on;
	config->latent_norm = find_typical(reader, family->latent_norm.names[0]) != NULL;
	if (family->norms.router || config->latent_norm)
		layer->norm_epsilon = (float)key_real_or(&reader->keys, "attention.layer_norm_rms_epsilon", 0, 1, NAN);
	config->expert_bias = config->shared_bias = family->expert_bias.on;
	config->shared_gate = layer->shared.count && family->shared.gate.names[0];
	return err->code;
}

static int read_model(struct model_config *config, json_object *keys, struct tensor_list tensors, struct error *err)
{
	const struct json_reader top = json_reader_start(keys, err), general = json_reader_enter(&top, "general");
	const struct json_reader prism = json_reader_enter(&top, "prism");
	const char *name = json_text(key_value(&general, "architecture"));
	const struct reader reader = { json_reader_enter(&top, name), tensors, config };

	if (!*name)
		return error_set(err, -EINVAL, "general.architecture is missing or not a string");
	find_layers(&reader);
	if (err->code < 0)
		return err->code;
	if (config->layers.n_moe == 0)
		return error_set(err, -EINVAL,
				 "this %.80s model is dense: none of its %u layers has experts; " DENSE_ADVICE, name,
				 config->layers.count);
	if (key_present(&prism, "hadamard.version"))
		return error_set(err, -ENOTSUP,
				 "its weights expect rotated inputs (prism.hadamard), which are not served; choose "
				 "another file");

	int r = read_family(&reader, name, err);
	return r < 0 ? r : read_rules(&reader, err);
}

int gguf_config_read(struct model_config *config, const struct shards *shards, struct error *err)
{
	*config = (struct model_config){ .is_gguf = true };

	int r = read_model(config, shards->gguf->parts[0]->keys, shards->tensors, err);
	if (r < 0)
		error_prefix(err, "%s", shards->path);
	return r;
}
