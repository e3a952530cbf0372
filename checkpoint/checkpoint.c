#include "checkpoint/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/config/gguf_config.h"
#include "checkpoint/container/gguf_choice.h"
#include "checkpoint/container/hub.h"
#include "checkpoint/layer/describe.h"
#include "checkpoint/layer/identity.h"
#include "checkpoint/layer/remainder.h"
#include "checkpoint/lora/adapter_config.h"
#include "checkpoint/quant/bind.h"
#include "common/util.h"

struct checkpoint {
	char *path; /* of the folder or of the GGUF file */
	struct model_config config;
	struct storage storage;
	struct shards shards;
};

struct open_layer {
	struct checkpoint_layer layer;
	struct layer_block block;
	struct name_list routed_types, shared_types; /* hold the formats of a GGUF layer */
};

/* Settles an undecided layer. In a dense one, leaving a router out in silence would hide a config that does not belong
 * to these weights. */
static int look_for_router(struct checkpoint *checkpoint, uint32_t number, struct error *err)
{
	enum layer_kind *kind = &checkpoint->config.layers.kinds[number];
	struct layer_block block;
	int r = block_open(&block, &checkpoint->config, &checkpoint->shards, "", number, LAYER_HEADERS_ONLY, err);

	if (r < 0)
		return r;
	const struct tensor *router = block_find_part(&block, block_choose(&block, checkpoint->config.family.routers));
	if (*kind == LAYER_UNDECIDED)
		*kind = router ? LAYER_ROUTED : LAYER_DENSE;
	else if (router)
		r = tensor_refuse(router, -EINVAL, err, "is a router, but " CONFIG_FILE " makes layer %u dense",
				  number);
	block_close(&block);
	return r;
}

static int settle_shared_width(struct checkpoint *checkpoint, struct error *err)
{
	struct model_config *config = &checkpoint->config;
	const struct shared_rule *rule = &config->family.shared;
	struct layer_block block;
	int r = block_open(&block, config, &checkpoint->shards, "", config->layers.moe[0], LAYER_HEADERS_ONLY, err);

	block.schemes = &checkpoint->storage.schemes;
	for (size_t i = 0; r == 0 && i < FAMILY_MAX_CHOICES && rule->layouts[i]; i++) {
		const struct weight up = { tensor_name("%s.%s", rule->modules[0], rule->layouts[i]->up),
					   .rows = config->layer.routed.width, .cols = config->layer.hidden };

		if (bind_weight(&block, &up, &(struct matrix){ 0 }, NULL) == 0)
			config->layer.shared = (struct experts){ 1, config->layer.routed.width };
	}
	block_close(&block);
	return r;
}

static int open_folder(struct checkpoint *checkpoint, struct error *err)
{
	struct layer_list *layers = &checkpoint->config.layers;
	int r = model_config_load(&checkpoint->config, &checkpoint->storage, checkpoint->path, err);

	if (r == 0)
		r = shards_open(&checkpoint->shards, checkpoint->path, checkpoint->storage.weights_file, err);
	for (uint32_t number = 0; r == 0 && number < layers->count; number++) {
		/* The config of a dense Jamba gives it one expert, so only a router shows that a layer has any. */
		if (layers->kinds[number] == LAYER_ROUTED && checkpoint->config.layer.routed.count == 1)
			layers->kinds[number] = LAYER_UNDECIDED;
		if (layers->kinds[number] == LAYER_DENSE || layers->kinds[number] == LAYER_UNDECIDED)
			r = look_for_router(checkpoint, number, err);
	}
	layer_list_gather(layers);
	if (r == 0 && layers->n_moe == 0)
		return error_set(err, -EINVAL, "%s: no layer has a router, so the model is dense; " DENSE_ADVICE,
				 checkpoint->path);
	return r == 0 && checkpoint->config.family.shared.may_ignore_count ? settle_shared_width(checkpoint, err) : r;
}

static int open_gguf(struct checkpoint *checkpoint, struct error *err)
{
	int r = shards_open_gguf(&checkpoint->shards, checkpoint->path, err);

	return r < 0 ? r : gguf_config_read(&checkpoint->config, &checkpoint->shards, err);
}

/* A folder without safetensors weights stands for its GGUF model, if it has one. */
int checkpoint_locate(const char *name, char **ret_path, struct error *err)
{
	char *file;

	int r = hub_resolve(name, ret_path, err);
	if (r < 0 || has_shards(*ret_path) || folder_has(*ret_path, ADAPTER_CONFIG_FILE))
		return r;
	r = gguf_choose(*ret_path, NULL, &file, err);
	if (r == 0)
		return 0;
	free(*ret_path);
	*ret_path = r > 0 ? file : NULL;
	return MIN(r, 0);
}

int checkpoint_open(const char *name, struct checkpoint **ret, struct error *err)
{
	struct checkpoint *checkpoint = calloc(1, sizeof *checkpoint);

	if (!checkpoint)
		return error_no_memory(err);
	int r = checkpoint_locate(name, &checkpoint->path, err);
	if (r == 0)
		r = is_gguf_file(checkpoint->path) ? open_gguf(checkpoint, err) : open_folder(checkpoint, err);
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
	schemes_free(&checkpoint->storage.schemes);
	free(checkpoint->path);
	free(checkpoint);
}

const char *checkpoint_folder(const struct checkpoint *checkpoint)
{
	return checkpoint->path;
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

/* Lists the types of gate, up and down, each once. One tensor holds that matrix of every expert. */
static const char *gguf_format(const struct experts *experts, struct name_list *types)
{
	const char *up = matrix_tensor(&experts->up, 0)->type, *down = matrix_tensor(&experts->down, 0)->type;
	const char *gate = experts->gate.read ? matrix_tensor(&experts->gate, 0)->type : up;
	const bool new_up = strcmp(up, gate) != 0, new_down = strcmp(down, gate) != 0 && strcmp(down, up) != 0;

	snprintf(types->text, sizeof types->text, "%s%s%s%s%s", gate, new_up ? "+" : "", new_up ? up : "",
		 new_down ? "+" : "", new_down ? down : "");
	return types->text;
}

static const char *format_of(const struct experts *experts, const struct model_config *config, struct name_list *types)
{
	return experts->count && config->is_gguf ? gguf_format(experts, types) : experts_format(experts);
}

static void summarize(struct open_layer *open)
{
	const struct tensor_list tensors = open->block.tensors;
	struct checkpoint_layer *layer = &open->layer;

	for (size_t i = 0; i < tensors.count; i++)
		layer->bytes += tensors.items[i]->size;

	struct layer_footprint footprint = layer_footprint(&layer->desc);
	layer->resident_bytes = footprint.router.bytes + footprint.routed.bytes + footprint.dense.bytes;
	layer->format = format_of(&layer->desc.routed, open->block.config, &open->routed_types);
	layer->shared_format = format_of(&layer->desc.shared, open->block.config, &open->shared_types);
}

static int fill_layer(struct open_layer *open, const struct checkpoint *checkpoint, uint32_t number,
		      enum layer_mode mode, struct error *err)
{
	struct layer_block *block = &open->block;
	int r = block_open(block, &checkpoint->config, &checkpoint->shards, "", number, mode, err);

	block->schemes = &checkpoint->storage.schemes;
	if (r < 0)
		return r;
	r = describe_layer(&open->layer.desc, block, checkpoint->config.layers.kinds[number], err);
	r = block_check_index(block, &checkpoint->shards, r, err);
	open->layer.desc.allow_integer_inputs = mode == LAYER_QUANTIZED_ACTIVATIONS;
	open->layer.desc.allow_bf16_inputs = mode == LAYER_BF16_ACTIVATIONS;
	if (r == 0)
		r = fingerprint(block->tensors, strlen(block->prefix.text), &open->layer.fingerprint, err);
	if (r == 0)
		summarize(open);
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

int checkpoint_layer_experts_digest(const struct checkpoint_layer *layer, uint64_t *ret, struct error *err)
{
	return layer_experts_digest(&container_of(layer, struct open_layer, layer)->block, ret, err);
}

int checkpoint_visit_remainder(const struct checkpoint *checkpoint, remainder_visitor *visit, void *context,
			       struct error *err)
{
	if (checkpoint->config.is_gguf)
		return error_set(err, -ENOTSUP, "%s is a GGUF file, and not a safetensors checkpoint",
				 checkpoint->path);
	return remainder_visit(&checkpoint->config, &checkpoint->storage.schemes, &checkpoint->shards, visit, context,
			       err);
}
