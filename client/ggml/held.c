#include "client/ggml/held.h"

#include <stdlib.h>

#include "client/ggml/names.h"

struct held_layer *held_find(const struct held_experts *held, uint32_t number)
{
	for (size_t i = 0; i < held->n_layers; i++)
		if (held->layers[i].number == number)
			return &held->layers[i];
	return NULL;
}

static struct held_layer *find_or_append(struct held_experts *held, uint32_t number)
{
	struct held_layer *found = held_find(held, number);
	if (found)
		return found;

	struct held_layer *layers = reallocarray(held->layers, held->n_layers + 1, sizeof *layers);
	if (!layers)
		return NULL;
	held->layers = layers;
	layers[held->n_layers] = (struct held_layer){ .number = number };
	return &layers[held->n_layers++];
}

static int read_memory(const void *source, uint64_t offset, size_t size, void *out, struct error *err)
{
	memcpy(out, (const char *)source + offset, size);
	return 0;
}

int held_add(struct held_experts *held, const struct ggml_tensor *tensor, struct experts_name name, const void *data,
	     struct error *err)
{
	const struct experts_tensor described = {
		.name = name,
		.type = tensor->type,
		.dims = { tensor->ne[0], tensor->ne[1], tensor->ne[2] },
		.size = ggml_nbytes(tensor),
		.read = read_memory,
		.source = data,
	};

	struct held_layer *layer = find_or_append(held, name.layer);
	if (!layer)
		return error_no_memory(err);
	if (layer->tensors & held_tensor_bit(name))
		return error_set(err, -ENOTSUP, "llama.cpp changes %s, but the daemon's copy cannot change",
				 tensor->name);
	layer->tensors |= held_tensor_bit(name);
	return experts_digest_add(&layer->digest, &described, err);
}

void held_clear(struct held_experts *held)
{
	free(held->layers);
	*held = (struct held_experts){ 0 };
}

static int compare_layer(const struct held_layer *layer, const struct moe_model *model, struct error *err)
{
	const struct moe_experts_info *theirs = moe_model_layer_experts(model, layer->number);

	if (!moe_model_layer(model, layer->number))
		return error_set(err, -ENOENT,
				 "has no layer %u; if that is for multi-token prediction, use moectl exec --model",
				 layer->number);
	if (!theirs || !theirs->digest)
		return error_set(err, -ENOENT, "was not loaded from a GGUF file");
	if (theirs->digest != layer->digest)
		return error_set(err, -ENOENT, "has other experts in layer %u", layer->number);
	return 0;
}

int held_compare(const struct held_experts *held, const struct moe_model *model, struct error *err)
{
	const struct moe_model_info *info = moe_model_describe(model);
	int r = 0;

	for (size_t i = 0; r == 0 && i < held->n_layers; i++)
		r = compare_layer(&held->layers[i], model, err);
	for (size_t i = 0; r == 0 && i < info->n_layers; i++)
		if (!held_find(held, info->layer_numbers[i]))
			r = error_set(err, -ENOENT,
				      "also has layer %u, whose experts llama.cpp keeps for itself (give it -ot "
				      "'" BACKEND_OVERRIDE "')",
				      info->layer_numbers[i]);
	return r;
}
