#include "checkpoint/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/container/hub.h"
#include "checkpoint/layer/identity.h"
#include "checkpoint/lora/updates.h"
#include "common/hash.h"
#include "common/util.h"

#define N_UPDATES 6
#define NO_FACTOR "is not a LoRA factor of any expert of this %s"

struct open_adapter {
	struct checkpoint_adapter adapter;
	struct model_config model; /* Its family has the names of transformers, which PEFT uses, even for a GGUF. */
	struct adapter_config config;
	struct shards shards;
	struct pool renamed; /* holds the tensors that have another name in the file */
};

struct layer_updates {
	struct adapter_desc desc;
	struct layer_block block;
};

static const struct update *update_at(const struct adapter_desc *desc, size_t i)
{
	return (const struct update *[N_UPDATES]){ &desc->routed.gate, &desc->routed.up, &desc->routed.down,
						   &desc->shared.gate, &desc->shared.up, &desc->shared.down }[i];
}

static uint32_t largest_rank(const struct adapter_desc *desc)
{
	uint32_t rank = 0;

	for (size_t i = 0; i < N_UPDATES; i++)
		rank = MAX(rank, update_at(desc, i)->rank);
	return rank;
}

/* Close the block whatever the result. */
static int open_updates(struct layer_updates *layer, const struct open_adapter *open, uint32_t number,
			enum layer_mode mode, struct error *err)
{
	int r = block_open(&layer->block, &open->model, &open->shards, ADAPTER_ROOT, number, mode, err);

	return r < 0 ? r : describe_updates(&layer->desc, &layer->block, &open->config, err);
}

enum tensor_use {
	USE_OUTSIDE, /* none of the blocks that were found has the tensor */
	USE_LEFT,
	USE_TAKEN,
};

/* `uses` has an entry for each tensor of the file. */
static void summarize(struct open_adapter *open, const struct layer_updates *layer, enum tensor_use *uses)
{
	struct checkpoint_adapter *adapter = &open->adapter;
	const struct tensor_list all = open->shards.tensors;

	for (size_t i = 0; i < layer->block.tensors.count; i++) {
		const struct tensor *tensor = layer->block.tensors.items[i];

		uses[tensors_under(all, tensor->name).items - all.items] = layer->block.taken[i] ? USE_TAKEN : USE_LEFT;
		adapter->bytes += layer->block.taken[i] ? tensor->size : 0;
	}
	for (size_t i = 0; i < N_UPDATES; i++) {
		const struct update *update = update_at(&layer->desc, i);
		uint32_t count = i < N_UPDATES / 2 ? open->model.layer.routed.count : 1;

		if (update->rank)
			adapter->fingerprint = hash_add(adapter->fingerprint, update->factor, count * sizeof(float));
	}
	adapter->rank = MAX(adapter->rank, largest_rank(&layer->desc));
}

/* No client can update the routed experts. It can update the rest of a block, if it runs that part itself. */
static int check_untaken(struct open_adapter *open, const struct tensor *tensor, enum tensor_use use, struct error *err)
{
	const struct model_config *model = &open->model;
	const enum model_part part = adapter_part_of(model, tensor->name);
	char *unapplied = open->adapter.unapplied;

	if (part == PART_ROUTED && use == USE_LEFT)
		return tensor_refuse(tensor, -ENOTSUP, err, NO_FACTOR, model->model_type);
	if (part == PART_ROUTED)
		return tensor_refuse(
			tensor, -ENOTSUP, err,
			NO_FACTOR ": it lies in none of its MoE blocks, of which the first is %s*", model->model_type,
			block_prefix("", model->family.stack, model->layers.moe[0], model->family.blocks[0]).text);
	if ((part == PART_BLOCK || use == USE_LEFT) && !*unapplied)
		snprintf(unapplied, ADAPTER_NAME_SIZE, "%s", tensor->name + strlen(ADAPTER_ROOT));
	return 0;
}

static int check_layers(struct open_adapter *open, enum tensor_use *uses, struct error *err)
{
	const struct layer_list *layers = &open->model.layers;
	const struct tensor_list all = open->shards.tensors;
	struct layer_updates layer;

	for (uint32_t i = 0; i < layers->n_moe; i++) {
		int r = open_updates(&layer, open, layers->moe[i], LAYER_HEADERS_ONLY, err);

		if (r == 0) {
			summarize(open, &layer, uses);
			r = adapter_identity_add(&open->adapter.identity, &layer.block, &layer.desc, layers->moe[i],
						 err);
		}
		block_close(&layer.block);
		if (r < 0)
			return r;
	}
	for (size_t i = 0; i < all.count; i++) {
		int r = uses[i] == USE_TAKEN ? 0 : check_untaken(open, all.items[i], uses[i], err);
		if (r < 0)
			return r;
	}
	return 0;
}

static int open_folder(struct open_adapter *open, const char *folder, struct error *err)
{
	if (is_gguf_file(folder))
		return error_set(err, -ENOTSUP,
				 "%s is a GGUF file; name the PEFT folder that the adapter was converted from", folder);

	int r = adapter_config_load(&open->config, folder, err);
	if (r == 0 && !folder_has(folder, ADAPTER_WEIGHTS_FILE) && folder_has(folder, "adapter_model.bin"))
		r = error_set(err, -ENOTSUP, "%s has only adapter_model.bin; save it as safetensors", folder);
	return r < 0 ? r : shards_open_file(&open->shards, folder, ADAPTER_WEIGHTS_FILE, err);
}

/* Checks an adapter whose files have been opened with that result, and closes it after any failure. */
static int finish_opening(struct open_adapter *open, const struct model_config *model, int result,
			  struct checkpoint_adapter **ret, struct error *err)
{
	enum tensor_use *uses = NULL;
	int r = result;

	open->model = *model;
	if (r == 0)
		r = family_find(model->family.model_types[0], &open->model.family, err);
	if (r == 0)
		r = fingerprint(open->shards.tensors, 0, &open->adapter.fingerprint, err);
	if (r == 0) /* The fingerprint is of the names in the file. */
		r = adapter_names_normalize(open->shards.tensors, &open->renamed, err);
	if (r == 0) {
		uses = calloc(open->shards.tensors.count + 1, sizeof *uses);
		r = uses ? check_layers(open, uses, err) : error_no_memory(err);
	}
	free(uses);
	open->config.match_until_ns = 0; /* Reading the layers only repeats the matches that have been made. */
	if (r < 0)
		adapter_close(&open->adapter);
	else
		*ret = &open->adapter;
	return r;
}

int adapter_open(const struct model_config *model, const char *name, struct checkpoint_adapter **ret, struct error *err)
{
	struct open_adapter *open = calloc(1, sizeof *open);
	char *folder = NULL;

	if (!open)
		return error_no_memory(err);

	int r = hub_resolve(name, &folder, err);
	if (r == 0)
		r = open_folder(open, folder, err);
	free(folder);
	return finish_opening(open, model, r, ret, err);
}

bool adapter_lies_beside(const struct checkpoint *checkpoint)
{
	return folder_has(checkpoint_folder(checkpoint), ADAPTER_CONFIG_FILE);
}

int adapter_open_upload(const struct model_config *model, const struct adapter_upload_files *files,
			struct checkpoint_adapter **ret, struct error *err)
{
	struct open_adapter *open = calloc(1, sizeof *open);

	if (!open)
		return error_no_memory(err);

	int r = adapter_config_load_upload(&open->config, files->config, err);
	if (r == 0)
		r = shards_open_upload(&open->shards, ADAPTER_WEIGHTS_FILE, files->weights, err);
	return finish_opening(open, model, r, ret, err);
}

void adapter_close(struct checkpoint_adapter *adapter)
{
	struct open_adapter *open = container_of(adapter, struct open_adapter, adapter);

	shards_close(&open->shards);
	pool_free(&open->renamed);
	adapter_config_free(&open->config);
	free(open);
}

int adapter_read_layer(const struct checkpoint_adapter *adapter, uint32_t number, adapter_user *use, void *context,
		       struct error *err)
{
	struct layer_updates layer;

	int r = open_updates(&layer, container_of(adapter, struct open_adapter, adapter), number, LAYER_EXACT, err);
	if (r == 0 && largest_rank(&layer.desc))
		r = use(context, &layer.desc, err);
	block_close(&layer.block);
	return r;
}
