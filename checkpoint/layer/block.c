#include "checkpoint/layer/block.h"

#include <fnmatch.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/quant/gguf_rows.h"
#include "common/util.h"

/* Where a stack of layers moves to when a model gains or loses a wrapper, or transformers renames it. */
static const char *const stacks[] = {
	"model.layers",		 "model.language_model.layers",	   "language_model.model.layers",
	"language_model.layers", "language_model.model.blocks",	   "language.model.layers",
	"llm.model.layers",	 "thinker.model.layers",	   "thinker.model.language_model.layers",
	"backbone.layers",	 "language_model.backbone.layers", "layers",
};

struct tensor_name block_prefix(const char *root, const char *stack, uint32_t number, const char *block)
{
	return tensor_name("%s%s.%u.%s%s", root, stack, number, block, *block ? "." : "");
}

static bool starts_with(const char *name, const char *start)
{
	return strncmp(name, start, strlen(start)) == 0;
}

/* `name` is that of any tensor. */
static bool is_member(const struct layer_block *block, const char *name)
{
	const struct model_family *family = &block->config->family;

	if (!starts_with(name, block->prefix.text))
		return false;
	name += strlen(block->prefix.text);
	if (family->image_bias && strcmp(name, family->image_bias) == 0)
		return false;
	for (size_t i = 0; block->has_members && i < ARRAY_SIZE(family->members) && family->members[i]; i++)
		if (starts_with(name, family->members[i]))
			return true;
	return !block->has_members;
}

/* Returns whether the block has any tensor there. */
static bool try_place(struct layer_block *block, struct tensor_list all, const char *root, const char *stack,
		      uint32_t number, const char *module)
{
	block->prefix = block_prefix(root, stack, number, module);
	block->has_members = !*module;

	const struct tensor_list under = tensors_under(all, block->prefix.text);
	for (size_t i = 0; i < under.count; i++)
		if (is_member(block, under.items[i]->name))
			return true;
	return false;
}

/* Takes the published place, unless another has tensors. */
static void find_place(struct layer_block *block, struct tensor_list all, const char *root)
{
	const struct model_family *family = &block->config->family;
	const uint32_t number = block->number, first_decoder = block->config->layers.first_decoder;

	if (family->decoder_stack && number >= first_decoder) {
		try_place(block, all, root, family->decoder_stack, number - first_decoder, family->decoder_block);
		return;
	}
	for (size_t s = 0; s <= ARRAY_SIZE(stacks); s++)
		for (size_t b = 0; b < FAMILY_MAX_CHOICES && family->blocks[b]; b++)
			if (try_place(block, all, root, s ? stacks[s - 1] : family->stack, number, family->blocks[b]))
				return;
	try_place(block, all, root, family->stack, number, family->blocks[0]);
}

static int list_members(struct layer_block *block, const struct shards *shards, struct error *err)
{
	static const struct schemes no_schemes;
	const struct tensor_list under = tensors_under(shards->tensors, block->prefix.text);

	block->schemes = &no_schemes;
	block->path = shards->path;
	block->tensors.items = calloc(under.count + 1, sizeof(struct tensor *));
	block->taken = calloc(under.count + 1, sizeof *block->taken);
	if (!block->tensors.items || !block->taken) {
		block_close(block);
		return error_no_memory(err);
	}
	for (size_t i = 0; i < under.count; i++)
		if (is_member(block, under.items[i]->name))
			block->tensors.items[block->tensors.count++] = under.items[i];
	return 0;
}

int block_open(struct layer_block *block, const struct model_config *config, const struct shards *shards,
	       const char *root, uint32_t number, enum layer_mode mode, struct error *err)
{
	*block = (struct layer_block){ config, .number = number, .mode = mode };
	find_place(block, shards->tensors, root);
	return list_members(block, shards, err);
}

int block_open_all(struct layer_block *block, const struct model_config *config, const struct shards *shards,
		   struct error *err)
{
	*block = (struct layer_block){ config, .mode = LAYER_EXACT };
	return list_members(block, shards, err);
}

/* Whether a block can be described without the tensor, and then computes something else. */
static bool is_optional_term(const char *name)
{
	return fnmatch("*@(bias|g_idx|pre_quant_scale|weight_zero_point)", name, FNM_EXTMATCH) == 0;
}

int block_check_index(const struct layer_block *block, const struct shards *shards, int result, struct error *err)
{
	for (size_t i = 0; i < shards->n_disputes; i++) {
		const struct dispute *dispute = &shards->disputes[i];

		if (is_member(block, dispute->name) &&
		    (result == -ENOENT || dispute->other || is_optional_term(dispute->name)))
			return dispute_refuse(dispute, err);
	}
	return result;
}

void block_close(struct layer_block *block)
{
	free(block->tensors.items);
	free(block->taken);
	pool_free(&block->pool);
	*block = (struct layer_block){ 0 };
}

static struct tensor_list block_under(const struct layer_block *block, const char *start)
{
	return tensors_under(block->tensors, tensor_name("%s%s", block->prefix.text, start).text);
}

/* The names of a block's tensors all start with its prefix, so a search compares only the rest. */
struct name_key {
	const char *name;
	size_t prefix_length;
};

static int by_rest_of_name(const void *left, const void *right)
{
	const struct name_key *key = left;
	const struct tensor *const *tensor = right;

	return strcmp(key->name, (*tensor)->name + key->prefix_length);
}

static const struct tensor **find_entry(const struct layer_block *block, const char *name)
{
	const struct name_key key = { name, strlen(block->prefix.text) };

	return bsearch(&key, block->tensors.items, block->tensors.count, sizeof(struct tensor *), by_rest_of_name);
}

const struct tensor *block_find(const struct layer_block *block, const char *name)
{
	const struct tensor **found = name ? find_entry(block, name) : NULL;

	return found ? *found : NULL;
}

const struct tensor *block_find_part(const struct layer_block *block, const char *weight)
{
	const struct tensor *whole = block_find(block, weight);

	for (int as_module = 0; !whole && as_module <= 1; as_module++) {
		struct tensor_list parts =
			block_under(block, (as_module ? tensor_name("%s.", weight) : weight_part(weight, "")).text);

		for (size_t i = 0; i < parts.count; i++)
			if (!dtype_is_float(parts.items[i]->dtype))
				return parts.items[i];
	}
	return whole;
}

const char *block_choose(const struct layer_block *block, const choices names)
{
	for (size_t i = 0; i < FAMILY_MAX_CHOICES && names[i]; i++)
		if (block_find_part(block, names[i]))
			return names[i];
	return names[0];
}

const char *block_choose_module(const struct layer_block *block, const choices modules)
{
	for (size_t i = 0; i < FAMILY_MAX_CHOICES && modules[i]; i++)
		if (block_under(block, tensor_name("%s.", modules[i]).text).count > 0)
			return modules[i];
	return modules[0];
}

bool belongs_to_one_expert(const char *name)
{
	return fnmatch("experts.[0-9]*", name, 0) == 0 || fnmatch("experts.expert_[0-9]*", name, 0) == 0;
}

int block_missing(const struct layer_block *block, const char *name, struct error *err)
{
	return error_set(err, -ENOENT, "%s: tensor %s%s is missing", block->path, block->prefix.text, name);
}

int tensor_refuse(const struct tensor *tensor, int code, struct error *err, const char *format, ...)
{
	char text[sizeof err->message];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof text, format, arguments);
	va_end(arguments);
	return error_set(err, code, "%s: tensor %s %s", tensor->file->path, tensor->name, text);
}

int tensor_check_shape(const struct tensor *tensor, struct tensor_shape shape, struct error *err)
{
	if (shape_equal(&tensor->shape, &shape))
		return 0;
	return tensor_refuse(tensor, -EINVAL, err, "has shape %s, but the model's %s implies %s",
			     shape_show(&tensor->shape).text, tensor->gguf_type ? "header" : CONFIG_FILE,
			     shape_show(&shape).text);
}

int tensor_check_gguf_type(const struct tensor *tensor, struct error *err)
{
	if (!tensor->gguf_type || gguf_type_is_served(tensor->gguf_type))
		return 0;
	return tensor_refuse(tensor, -ENOTSUP, err,
			     "is %s, which is not served; choose another file, such as Q4_K_M. The served types are %s",
			     tensor->type, gguf_served_types().text);
}

static struct tensor_shape squeeze(const struct tensor_shape *shape)
{
	struct tensor_shape squeezed = { 0 };

	for (uint32_t i = 0; i < shape->rank; i++)
		if (shape->dims[i] != 1)
			squeezed.dims[squeezed.rank++] = shape->dims[i];
	return squeezed;
}

int tensor_check_extent(const struct tensor *tensor, struct tensor_shape shape, struct error *err)
{
	struct tensor_shape found = squeeze(&tensor->shape), wanted = squeeze(&shape);

	return shape_equal(&found, &wanted) ? 0 : tensor_check_shape(tensor, shape, err);
}

static bool *taken_flag(const struct layer_block *block, const struct tensor *tensor)
{
	return &block->taken[find_entry(block, tensor->name + strlen(block->prefix.text)) - block->tensors.items];
}

void block_take(struct layer_block *block, const struct tensor *tensor)
{
	if (tensor)
		*taken_flag(block, tensor) = true;
}

bool block_has_taken(const struct layer_block *block, const struct tensor *tensor)
{
	return *taken_flag(block, tensor);
}

static int check_value_type(const struct tensor *tensor, bool integers, struct error *err)
{
	if (tensor->gguf_type && !integers)
		return tensor_check_gguf_type(tensor, err);
	if (integers ? dtype_is_integer(tensor->dtype) : dtype_is_float(tensor->dtype))
		return 0;
	return tensor_refuse(tensor, -ENOTSUP, err, "is %s, but must be %s", tensor->type,
			     integers ? "I32 or I64" : "BF16, F16 or F32");
}

/* Both kinds of value take four bytes. */
static int read_values(struct layer_block *block, const char *name, struct tensor_shape shape, bool integers,
		       void **ret, struct error *err)
{
	const struct tensor *tensor = block_find(block, name);
	size_t n = shape_elements(&shape);
	void *stored;

	if (!tensor)
		return block_missing(block, name, err);
	int r = check_value_type(tensor, integers, err);
	if (r == 0)
		r = tensor_check_extent(tensor, shape, err);
	if (r < 0)
		return r;
	block_take(block, tensor);
	*ret = pool_alloc(&block->pool, n, sizeof(float));
	if (!*ret)
		return error_no_memory(err);
	if (block->mode == LAYER_HEADERS_ONLY)
		return 0;
	if (is_gguf_quantized(tensor))
		return gguf_read_weights(tensor, GGUF_FLOATS, 0, n, *ret, err);

	r = tensor_load(tensor, &stored, err);
	if (r < 0)
		return r;
	if (!integers)
		dtype_to_f32(*ret, stored, tensor->dtype, n);
	else if (tensor->dtype == DTYPE_I32)
		memcpy(*ret, stored, tensor->size);
	else
		for (size_t i = 0; i < n; i++)
			((int32_t *)*ret)[i] = (int32_t)MAX(MIN(((int64_t *)stored)[i], INT32_MAX), INT32_MIN);
	free(stored);
	return 0;
}

int block_read_floats(struct layer_block *block, const char *name, struct tensor_shape shape, float **ret,
		      struct error *err)
{
	void *values = NULL;
	int r = read_values(block, name, shape, false, &values, err);

	*ret = values;
	return r;
}

int block_read_integers(struct layer_block *block, const char *name, struct tensor_shape shape, int32_t **ret,
			struct error *err)
{
	void *values = NULL;
	int r = read_values(block, name, shape, true, &values, err);

	*ret = values;
	return r;
}

int block_check_all_taken(const struct layer_block *block, struct error *err)
{
	for (size_t i = 0; i < block->tensors.count; i++)
		if (!block->taken[i] &&
		    block->tensors.items[i]->size > 0) /* A shared expert of no width is saved too. */
			return tensor_refuse(block->tensors.items[i], -ENOTSUP, err,
					     "is not expected in this family's MoE block, and ignoring it could change "
					     "the result");
	return 0;
}
