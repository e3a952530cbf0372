/* Models, and what the daemon says of their layers. */
#include <stdlib.h>

#include "client/lib/direct.h"
#include "common/util.h"

static void destroy_model(struct client_handle *handle)
{
	moe_model_close(container_of(handle, struct moe_model, handle));
}

static struct moe_layer_info layer_info(const Moe__Layer *layer)
{
	return (struct moe_layer_info){
		.number = layer->number,
		.hidden = layer->hidden,
		.width = layer->width,
		.experts = layer->experts,
		.top_k = layer->top_k,
		.shared_width = layer->shared_width,
		.max_top_k = layer->max_top_k,
		.chunk_rows = layer->chunk_rows,
		.weight_bytes = layer->weight_bytes,
		.fingerprint = layer->fingerprint,
		.device = layer->device,
		.format = layer->format,
		.gpu_uuid = *layer->gpu_uuid ? layer->gpu_uuid : NULL,
		.expert_hidden = layer->expert_hidden,
		.vocabulary = layer->vocabulary,
	};
}

#define SAME_ACTIVATION(name) SAME_AS_WIRE(MOE_ACTIVATION_, MOE__ACTIVATION__ACTIVATION_, name)
EACH_ACTIVATION(SAME_ACTIVATION);

static struct moe_experts_info experts_info(const Moe__Layer *layer)
{
	return (struct moe_experts_info){
		.digest = layer->experts_digest,
		.activation = layer->activation,
		.alpha = layer->activation_alpha,
		.beta = layer->activation_beta,
		.limit = layer->activation_limit,
		.weighs_inputs = layer->weighs_inputs,
		.identity_experts = layer->identity_experts,
	};
}

static struct moe_model *model_from_reply(Moe__Reply *reply)
{
	const Moe__Model *source = reply->model;
	size_t n = source->n_layers;

	size_t per_layer = sizeof(struct moe_layer_info) + sizeof(struct moe_experts_info) + sizeof(uint32_t);
	struct moe_model *model = malloc(sizeof *model + n * per_layer);
	if (!model)
		return NULL;

	model->experts = (struct moe_experts_info *)&model->layers[n];
	uint32_t *numbers = (uint32_t *)&model->experts[n];
	model->id = source->handle;
	model->reply = reply;
	model->info = (struct moe_model_info){ source->name, source->family, (uint32_t)n, numbers };
	for (size_t i = 0; i < n; i++) {
		model->layers[i] = layer_info(source->layers[i]);
		model->experts[i] = experts_info(source->layers[i]);
		numbers[i] = source->layers[i]->number;
	}
	return model;
}

int moe_model_open(struct moe_client *client, const char *name, struct moe_model **ret, struct moe_error *err)
{
	Moe__OpenModel open = MOE__OPEN_MODEL__INIT;
	struct rpc rpc;

	if (name)
		open.name = (char *)name;
	int r = rpc_call(client, COMMAND(OPEN_MODEL, open_model, &open), -1, MOE__REPLY__BODY_MODEL, &rpc,
			 as_error(err));
	if (r < 0)
		return r;

	struct moe_model *model = model_from_reply(rpc.reply);
	if (model)
		rpc.reply = NULL;
	rpc_clear(client, &rpc);
	if (!model)
		return error_no_memory(as_error(err));
	client_handle_add(&model->handle, client, destroy_model);
	*ret = model;
	return 0;
}

void moe_model_close(struct moe_model *model)
{
	if (!model)
		return;
	direct_forget(model->handle.client, model->id);
	client_handle_remove(&model->handle);
	moe__reply__free_unpacked(model->reply, NULL);
	free(model);
}

const struct moe_model_info *moe_model_describe(const struct moe_model *model)
{
	return &model->info;
}

const struct moe_layer_info *moe_model_layer(const struct moe_model *model, uint32_t number)
{
	for (uint32_t i = 0; i < model->info.n_layers; i++)
		if (model->layers[i].number == number)
			return &model->layers[i];
	return NULL;
}

bool layer_name_find(const struct moe_model *model, uint32_t number, struct layer_name *ret)
{
	const struct moe_layer_info *info = moe_model_layer(model, number);

	if (info)
		*ret = (struct layer_name){ model->id, model->info.n_layers, (uint32_t)(info - model->layers), number };
	return info;
}

uint64_t moe_model_layer_identity(const struct moe_model *model, uint32_t number)
{
	const struct moe_layer_info *layer = moe_model_layer(model, number);

	return layer ? model->reply->model->layers[layer - model->layers]->identity : 0;
}

const struct moe_experts_info *moe_model_layer_experts(const struct moe_model *model, uint32_t number)
{
	const struct moe_layer_info *layer = moe_model_layer(model, number);
	const struct moe_experts_info *experts = layer ? &model->experts[layer - model->layers] : NULL;

	return experts && experts->activation != MOE__ACTIVATION__ACTIVATION_UNKNOWN ? experts : NULL;
}

int moe_model_expert_counts(struct moe_model *model, uint32_t flags, uint64_t *counts, size_t n, struct moe_error *err)
{
	const size_t expected = (size_t)model->info.n_layers * model->layers->experts;
	Moe__CountExperts count = MOE__COUNT_EXPERTS__INIT;
	struct rpc rpc;

	if (flags & ~MOE_COUNTS_RESET)
		return error_set(as_error(err), -ENOTSUP, "libmoe " MOED_VERSION " does not know the flags %#x", flags);
	if (n != expected)
		return error_set(as_error(err), -EINVAL, "%s has %zu experts in its layers, not %zu", model->info.name,
				 expected, n);
	count.model = model->id;
	count.reset = flags & MOE_COUNTS_RESET;

	int r = rpc_call(model->handle.client, COMMAND(COUNT_EXPERTS, count_experts, &count), -1,
			 MOE__REPLY__BODY_EXPERT_COUNTS, &rpc, as_error(err));
	if (r < 0)
		return r;

	const Moe__ExpertCounts *given = rpc.reply->expert_counts;
	for (size_t i = 0; i < n; i++)
		counts[i] = i < given->n_counts ? given->counts[i] : 0;
	rpc_clear(model->handle.client, &rpc);
	return 0;
}
