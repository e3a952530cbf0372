#include "checkpoint/layer/remainder.h"

#include <fnmatch.h>
#include <stdlib.h>

#include "checkpoint/layer/mlp.h"
#include "checkpoint/quant/bind.h"

/* The layers for multi-token prediction follow the others in their stack, or have a name of their own. `prefix` is that
 * of any block in the stack. */
static void take_prediction_layers(struct layer_block *all, const char *prefix)
{
	const size_t stack_length = strcspn(prefix, "0123456789");

	for (size_t i = 0; i < all->tensors.count; i++) {
		const char *name = all->tensors.items[i]->name;

		all->taken[i] = all->taken[i] || fnmatch("?(*.)mtp[._]*", name, FNM_EXTMATCH) == 0 ||
				(strncmp(name, prefix, stack_length) == 0 &&
				 strtoul(name + stack_length, NULL, 10) >= all->config->layers.count);
	}
}

static int take_routed(struct layer_block *all, const struct shards *shards, struct error *err)
{
	const struct model_config *config = all->config;
	struct tensor_name first_prefix = { "" };
	struct layer_block block;

	for (size_t n = 0; n < config->layers.n_moe; n++) {
		int r = block_open(&block, config, shards, "", config->layers.moe[n], LAYER_HEADERS_ONLY, err);
		if (r < 0)
			return r;
		for (size_t i = 0; i < block.tensors.count; i++)
			if (is_routed_tensor(&config->family, block.tensors.items[i]->name + strlen(block.prefix.text)))
				block_take(all, block.tensors.items[i]);
		if (n == 0)
			first_prefix = block.prefix;
		block_close(&block);
	}
	take_prediction_layers(all, first_prefix.text); /* This comes last, so that it matches few names. */
	return 0;
}

static bool holds_codes(const struct tensor *tensor)
{
	const char *part = strrchr(tensor->name, '.');

	if (!part || strlen(tensor->name) >= TENSOR_NAME_SIZE)
		return false;
	if (strcmp(part, ".weight") == 0)
		return tensor->size > 0 && tensor->size <= shape_elements(&tensor->shape);
	return strcmp(part, ".qweight") == 0 || strcmp(part, ".weight_packed") == 0;
}

static int visit_decoded(struct layer_block *all, const struct tensor *codes, remainder_visitor *visit, void *context,
			 struct error *err)
{
	const struct weight weight = { tensor_name("%.*s.weight", (int)(strrchr(codes->name, '.') - codes->name),
						   codes->name) };
	const struct format *format;
	struct matrices matrix;

	int r = bind_decoded(all, &weight, &matrix, &format, err);
	if (r == 0)
		r = visit(context, &(struct kept_tensor){ weight.name.text, .decoded = &matrix }, err);
	pool_free(&all->pool);
	return r;
}

static int visit_stored(const struct tensor *tensor, remainder_visitor *visit, void *context, struct error *err)
{
	if (strncmp(tensor->type, "F8", 2) == 0)
		return tensor_refuse(tensor, -ENOTSUP, err, "is %s, but is no part of a matrix that can be decoded",
				     tensor->type);
	return visit(context, &(struct kept_tensor){ tensor->name, tensor->file->path }, err);
}

int remainder_visit(const struct model_config *config, const struct schemes *schemes, const struct shards *shards,
		    remainder_visitor *visit, void *context, struct error *err)
{
	struct layer_block all;

	int r = block_open_all(&all, config, shards, err);
	if (r < 0)
		return r;
	all.schemes = schemes;
	r = take_routed(&all, shards, err);
	for (size_t i = 0; r == 0 && i < all.tensors.count; i++)
		if (!all.taken[i] && holds_codes(all.tensors.items[i]))
			r = visit_decoded(&all, all.tensors.items[i], visit, context, err);
	for (size_t i = 0; r == 0 && i < all.tensors.count; i++)
		if (!all.taken[i])
			r = visit_stored(all.tensors.items[i], visit, context, err);
	block_close(&all);
	return r;
}
