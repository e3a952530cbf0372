#include "checkpoint/config/layer_list.h"

#include <ctype.h>
#include <stdlib.h>

#include "common/util.h"

#define DEFAULT_SPARSE_LAYERS 3 /* in each stack of a Switch Transformer */

/* Marks every step-th layer of [first, end), as far as the model goes. */
static void mark(struct layer_list *list, uint32_t first, uint32_t end, uint32_t step, enum layer_kind kind)
{
	for (uint32_t number = first; number < MIN(end, list->count); number += step)
		list->kinds[number] = kind;
}

static void mark_listed(const struct json_reader *reader, const char *key, struct layer_list *list,
			enum layer_kind kind)
{
	json_object *numbers = key_value(reader, key);
	bool ok = !numbers || json_object_is_type(numbers, json_type_array);

	for (size_t i = 0; ok && i < json_length(numbers); i++) {
		json_object *item = json_object_array_get_idx(numbers, i);

		ok = json_is_integer_in(item, 0, CHECKPOINT_MAX_LAYERS - 1);
		if (ok)
			mark(list, json_object_get_int(item), json_object_get_int(item) + 1, 1, kind);
	}
	if (!ok)
		refuse_value(reader, -EINVAL, key, "must be a list of layer numbers");
}

/* From a list that names the type of each layer. Any other type is dense; a router found there is refused later. */
static void mark_by_type(const struct json_reader *reader, const char *key, struct layer_list *list)
{
	json_object *types = key_value(reader, key);

	if (json_length(types) < list->count) {
		refuse_value(reader, -EINVAL, key, "must list the types of %u layers", list->count);
		return;
	}
	for (uint32_t i = 0; i < list->count; i++) {
		const char *type = json_text(json_object_array_get_idx(types, i));

		if (strcmp(type, "moe") == 0 || strcmp(type, "sparse") == 0)
			list->kinds[i] = LAYER_ROUTED;
		else
			list->kinds[i] = strcmp(type, "hash_moe") == 0 ? LAYER_HASHED : LAYER_DENSE;
	}
}

static uint32_t read_step(const struct json_reader *reader, const char *key)
{
	return key_integer_or(reader, key, 1, CHECKPOINT_MAX_LAYERS, 1);
}

/* Each rule returns the keys that decided, for an error message. */

static const char *all(const struct json_reader *reader, const struct model_family *family, struct layer_list *list)
{
	mark(list, 0, list->count, 1, LAYER_ROUTED);
	return family->layers_key;
}

static const char *sparse_step(const struct json_reader *reader, const struct model_family *family,
			       struct layer_list *list)
{
	uint32_t step = read_step(reader, "decoder_sparse_step");

	mark(list, step - 1, list->count, step, LAYER_ROUTED);
	if (!key_value(reader, "mlp_only_layers"))
		mark(list, 0, family->default_dense_layers, 1, LAYER_DENSE);
	mark_listed(reader, "mlp_only_layers", list, LAYER_DENSE);
	return "decoder_sparse_step and mlp_only_layers";
}

/* The key has a list of numbers, or one string of them with commas between. */
static void mark_enumerated(const struct json_reader *reader, const char *key, struct layer_list *list)
{
	if (!json_object_is_type(key_value(reader, key), json_type_string)) {
		mark_listed(reader, key, list, LAYER_ROUTED);
		return;
	}

	char *text = (char *)json_text(key_value(reader, key));
	while (*(text += strspn(text, ", "))) {
		if (!isdigit((unsigned char)*text)) {
			refuse_value(reader, -EINVAL, key, "must list layer numbers");
			return;
		}

		const unsigned long number = strtoul(text, &text, 10);
		if (number < list->count)
			list->kinds[number] = LAYER_ROUTED;
	}
}

/* The makers' own code honours moe_layer_freq, which is a step or a flag for each layer. transformers mostly does not.
 */
static void apply_frequency(const struct json_reader *reader, struct layer_list *list)
{
	const char *key = "moe_layer_freq";
	json_object *flags = key_value(reader, key);
	const bool listed = json_object_is_type(flags, json_type_array);
	const uint32_t step = flags && !listed ? read_step(reader, key) : 1;

	if (listed && json_length(flags) < list->count)
		refuse_value(reader, -EINVAL, key, "must have a flag for each of %u layers", list->count);
	for (uint32_t i = 0; i < list->count; i++)
		if (list->kinds[i] == LAYER_ROUTED &&
		    (listed ? !json_object_get_boolean(json_object_array_get_idx(flags, i)) : i % step != 0))
			list->kinds[i] = LAYER_UNDECIDED;
}

static const char *after_dense(const struct json_reader *reader, const struct model_family *family,
			       struct layer_list *list)
{
	if (key_value(reader, "mlp_layer_types")) {
		mark_by_type(reader, "mlp_layer_types", list);
		return "mlp_layer_types";
	}
	if (key_value(reader, "moe_layers_enum")) {
		mark_enumerated(reader, "moe_layers_enum", list);
		return "moe_layers_enum";
	}

	const uint32_t dense = json_length(key_value(reader, "moe_layer_freq")) ? 0 : family->default_dense_layers;
	mark(list, key_integer_or(reader, family->dense_key, 0, CHECKPOINT_MAX_LAYERS, dense), list->count, 1,
	     LAYER_ROUTED);
	apply_frequency(reader, list);
	return family->dense_key;
}

static const char *periodic(const struct json_reader *reader, const struct model_family *family,
			    struct layer_list *list)
{
	const uint32_t period = key_integer_or(reader, "expert_layer_period", 1, CHECKPOINT_MAX_LAYERS, 2);

	mark(list, key_integer_or(reader, "expert_layer_offset", 0, period - 1, 1), list->count, period, LAYER_ROUTED);
	return "expert_layer_period and expert_layer_offset";
}

static const char *interleaved(const struct json_reader *reader, const struct model_family *family,
			       struct layer_list *list)
{
	if (key_value(reader, "moe_layers")) {
		mark_listed(reader, "moe_layers", list, LAYER_ROUTED);
		return "moe_layers";
	}

	uint32_t step = read_step(reader, "interleave_moe_layer_step");
	mark(list, step - 1, list->count, step, LAYER_ROUTED);
	return "interleave_moe_layer_step";
}

static const char *range(const struct json_reader *reader, const struct model_family *family, struct layer_list *list)
{
	uint32_t step = read_step(reader, "moe_layer_interval"), last = list->count - 1;
	uint32_t first = key_integer_or(reader, "moe_layer_start_index", 0, CHECKPOINT_MAX_LAYERS, 1);

	if (!json_is_integer_in(key_value(reader, "moe_layer_end_index"), -1, -1))
		last = key_integer_or(reader, "moe_layer_end_index", 0, CHECKPOINT_MAX_LAYERS, last);
	mark(list, ROUND_UP(first + 1, step) - 1, last + 1, step, LAYER_ROUTED);
	return "moe_layer_start_index, moe_layer_end_index and moe_layer_interval";
}

static const char *pattern(const struct json_reader *reader, const struct model_family *family, struct layer_list *list)
{
	bool listed = key_value(reader, "layers_block_type");
	const char *key = listed ? "layers_block_type" : "hybrid_override_pattern";
	const char *letters = json_text(key_value(reader, key));
	size_t count = listed ? json_length(key_value(reader, key)) : strlen(letters);

	if (count < 1 || count > CHECKPOINT_MAX_LAYERS) {
		refuse_value(reader, -EINVAL, key, "must describe 1 to %d layers", CHECKPOINT_MAX_LAYERS);
		return key;
	}
	list->count = list->first_decoder = count;
	if (listed)
		mark_by_type(reader, key, list);
	for (size_t i = 0; letters[i]; i++)
		list->kinds[i] = letters[i] == 'E' ? LAYER_ROUTED : LAYER_DENSE;
	return key;
}

static const char *if_enabled(const struct json_reader *reader, const struct model_family *family,
			      struct layer_list *list)
{
	if (key_boolean_or(reader, "enable_moe_block", false))
		mark(list, 0, list->count, 1, LAYER_ROUTED);
	return "enable_moe_block";
}

static void mark_stack(const struct json_reader *reader, const char *step_key, const char *count_key,
		       struct layer_list *list, uint32_t first, uint32_t count)
{
	uint32_t sparse = key_integer_or(reader, count_key, 0, CHECKPOINT_MAX_LAYERS, DEFAULT_SPARSE_LAYERS);
	uint32_t step = key_integer_or(reader, step_key, 0, CHECKPOINT_MAX_LAYERS, count / MAX(sparse, 1));

	if (step > 0)
		mark(list, first + (step > 1), first + count, step, LAYER_ROUTED);
}

static const char *encoder_decoder(const struct json_reader *reader, const struct model_family *family,
				   struct layer_list *list)
{
	uint32_t encoder = key_integer(reader, "num_layers", 1, CHECKPOINT_MAX_LAYERS / 2), decoder = encoder;

	if (key_value(reader, "num_decoder_layers"))
		decoder = key_integer(reader, "num_decoder_layers", 0, CHECKPOINT_MAX_LAYERS / 2);
	list->first_decoder = encoder;
	list->count = encoder + decoder;
	mark_stack(reader, "encoder_sparse_step", "num_sparse_encoder_layers", list, 0, encoder);
	mark_stack(reader, "decoder_sparse_step", "num_sparse_decoder_layers", list, encoder, decoder);
	return "encoder_sparse_step and decoder_sparse_step";
}

static const struct {
	const char *(*apply)(const struct json_reader *reader, const struct model_family *family,
			     struct layer_list *list);
	bool counts; /* the layers itself, and not by num_hidden_layers */
} rules[] = {
	[LAYERS_ALL] = { all },
	[LAYERS_SPARSE_STEP] = { sparse_step },
	[LAYERS_AFTER_DENSE] = { after_dense },
	[LAYERS_PERIODIC] = { periodic },
	[LAYERS_INTERLEAVED] = { interleaved },
	[LAYERS_RANGE] = { range },
	[LAYERS_PATTERN] = { pattern, true },
	[LAYERS_IF_ENABLED] = { if_enabled },
	[LAYERS_ENCODER_DECODER] = { encoder_decoder, true },
};

static void mark_hashed(const struct json_reader *reader, const struct model_family *family, struct layer_list *list)
{
	uint32_t end = key_integer_or(reader, "num_hash_layers", 0, CHECKPOINT_MAX_LAYERS, family->default_hash_layers);

	for (uint32_t number = 0; number < MIN(end, list->count); number++)
		if (list->kinds[number] == LAYER_ROUTED)
			list->kinds[number] = LAYER_HASHED;
	if (key_value(reader, "mlp_layer_types"))
		mark_by_type(reader, "mlp_layer_types", list);
}

void layer_list_read(const struct json_reader *reader, const struct model_family *family, struct layer_list *list)
{
	if (!rules[family->layer_rule].counts)
		list->count = list->first_decoder = key_integer(reader, family->layers_key, 1, CHECKPOINT_MAX_LAYERS);

	const char *keys = rules[family->layer_rule].apply(reader, family, list);
	if (family->token_experts)
		mark_hashed(reader, family, list);
	layer_list_gather(list);
	for (uint32_t number = 0; number < list->count; number++) {
		if (list->kinds[number] == LAYER_HASHED && !family->token_experts)
			refuse(reader, -ENOTSUP, "%s has hash_moe, but this family has no hash routing", keys);
		if (list->kinds[number] == LAYER_HASHED)
			list->vocabulary = key_integer(reader, "vocab_size", 1, CONFIG_MAX_VOCABULARY);
	}
	if (list->n_moe == 0)
		refuse(reader, -EINVAL, "%s: none of the %u layers has experts, so the model is dense; " DENSE_ADVICE,
		       keys, list->count);
}

void layer_list_gather(struct layer_list *list)
{
	list->n_moe = 0;
	for (uint32_t number = 0; number < list->count; number++)
		if (list->kinds[number] != LAYER_DENSE)
			list->moe[list->n_moe++] = number;
}

void layer_list_reduce(const struct json_reader *reader, const struct layer_list *list, const char *key)
{
	json_object *array = key_value(reader, key);

	if (!json_object_is_type(array, json_type_array))
		return;

	json_object *value = json_object_array_get_idx(array, list->moe[0]);
	for (uint32_t i = 0; i < list->n_moe; i++)
		if (!value || !json_object_equal(value, json_object_array_get_idx(array, list->moe[i])))
			refuse_value(reader, -ENOTSUP, key, "must be the same for every MoE layer");
	json_object_object_add(reader->json, key, json_object_get(value));
}
