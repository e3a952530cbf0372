#include "checkpoint/checkpoint.h"

#include <stdlib.h>

#include "checkpoint/container/hub.h"
#include "checkpoint/layer/describe.h"
#include "checkpoint/layer/identity.h"
#include "common/util.h"

struct checkpoint {
	char *folder;
	struct model_config config;
	struct shards shards;
};

struct open_layer {
	struct checkpoint_layer layer;
	struct layer_block block;
};

/* Leaving such a layer out in silence would hide a config that does not belong to these weights. */
static int check_has_no_router(const struct checkpoint *checkpoint, uint32_t number, struct error *err)
{
	struct layer_block block;
	int r = block_open(&block, &checkpoint->config, &checkpoint->shards, "", number, LAYER_HEADERS_ONLY, err);

	if (r < 0)
		return r;
	const struct tensor *router = block_find_part(&block, block_choose(&block, checkpoint->config.family.routers));
	if (router)
		r = tensor_refuse(router, -EINVAL, err, "is a router, but " CONFIG_FILE " makes layer %u dense",
				  number);
	block_close(&block);
	return r;
}

int checkpoint_open(const char *name, struct checkpoint **ret, struct error *err)
{
	struct checkpoint *checkpoint = calloc(1, sizeof *checkpoint);

	if (!checkpoint)
		return error_no_memory(err);
	int r = hub_resolve(name, &checkpoint->folder, err);
	if (r == 0)
		r = model_config_load(&checkpoint->config, checkpoint->folder, err);
	if (r == 0)
		r = shards_open(&checkpoint->shards, checkpoint->folder, err);
	for (uint32_t number = 0; r == 0 && number < checkpoint->config.layers.count; number++)
		if (checkpoint->config.layers.kinds[number] == LAYER_DENSE)
			r = check_has_no_router(checkpoint, number, err);
	if (r < 0) {
		checkpoint_close(checkpoint);
		return r;
	}
	*ret = checkpoint;
	return 0;
}

void checkpoint_close(struct checkpoint *checkpoint)
{
	if (!checkpoint)
		return;
	shards_close(&checkpoint->shards);
	free(checkpoint->folder);
	free(checkpoint);
}

const char *checkpoint_folder(const struct checkpoint *checkpoint)
{
	return checkpoint->folder;
}

const struct model_config *checkpoint_config(const struct checkpoint *checkpoint)
{
	return &checkpoint->config;
}

static const char *matrix_format(const struct matrices *stack, uint32_t index)
{
	const struct quantization *q = matrix_quantization(stack, index);

	switch (q->coding) {
	case CODING_E4M3:
		return "FP8";
	case CODING_UINT8:
		return "INT8";
	case CODING_UINT4:
		return "INT4";
	case CODING_E2M1:
		return q->scale_type == SCALE_E8M0 ? "MXFP4" : "NVFP4";
	default:
		return dtype_name(stack->dtype);
	}
}

/* Returns the name that checkpoint_layer.format documents. */
static const char *experts_format(const struct experts *experts)
{
	const struct matrices *stacks[] = { &experts->gate, &experts->up, &experts->down };
	const char *format = experts->count ? matrix_format(&experts->up, 0) : NULL;

	for (size_t i = 0; i < ARRAY_SIZE(stacks); i++)
		for (uint32_t index = 0; stacks[i]->read && index < experts->count; index++)
			if (strcmp(matrix_format(stacks[i], index), format) != 0)
				return "mixed";
	return format;
}

static void summarize(struct checkpoint_layer *layer, struct tensor_list tensors)
{
	for (size_t i = 0; i < tensors.count; i++)
		layer->bytes += tensors.items[i]->size;

	struct layer_footprint footprint = layer_footprint(&layer->desc);
	layer->resident_bytes = footprint.router.bytes + footprint.routed.bytes + footprint.dense.bytes;
	layer->format = experts_format(&layer->desc.routed);
	layer->shared_format = experts_format(&layer->desc.shared);
}

static int fill_layer(struct open_layer *open, const struct checkpoint *checkpoint, uint32_t number,
		      enum layer_mode mode, struct error *err)
{
	struct layer_block *block = &open->block;
	int r = block_open(block, &checkpoint->config, &checkpoint->shards, "", number, mode, err);

	if (r == 0)
		r = describe_layer(&open->layer.desc, block, checkpoint->config.layers.kinds[number], err);
	open->layer.desc.allow_integer_inputs = mode == LAYER_QUANTIZED_ACTIVATIONS;
	if (r == 0)
		r = fingerprint(block->tensors, strlen(block->prefix.text), &open->layer.fingerprint, err);
	if (r == 0)
		summarize(&open->layer, block->tensors);
	return r;
}

int checkpoint_layer_open_as(struct checkpoint *checkpoint, uint32_t number, enum layer_mode mode,
			     struct checkpoint_layer **ret, struct error *err)
{
	if (number >= checkpoint->config.layers.count)
		return error_set(err, -ENOENT, "there is no layer %u: the model's last is %u", number,
				 checkpoint->config.layers.count - 1);
	if (checkpoint->config.layers.kinds[number] == LAYER_DENSE)
		return error_set(err, -ENOENT, "layer %u is dense: it has no experts", number);

	struct open_layer *open = calloc(1, sizeof *open);
	if (!open)
		return error_no_memory(err);
	int r = fill_layer(open, checkpoint, number, mode, err);
	if (r < 0) {
		checkpoint_layer_close(&open->layer);
		return r;
	}
	*ret = &open->layer;
	return 0;
}

void checkpoint_layer_close(struct checkpoint_layer *layer)
{
	if (!layer)
		return;

	struct open_layer *open = container_of(layer, struct open_layer, layer);
	block_close(&open->block);
	free(open);
}

int checkpoint_layer_identity(const struct checkpoint_layer *layer, uint64_t *ret, struct error *err)
{
	return layer_identity(&container_of(layer, struct open_layer, layer)->block, &layer->desc, ret, err);
}
