/* The sharded back end on rank 0: its weights, and the commands by which every rank keeps step with them. */
#include <stdio.h>
#include <stdlib.h>

#include "daemon/ranks/root.h"

/* A command on its way to one rank, and the answer. */
struct rank_call {
	struct rank_command command;
	struct rank_answer answer;
	struct transfer out, back;
};

static struct root *root_of(struct backend *backend)
{
	return container_of(backend, struct root, base);
}

/* ---- Commands ---- */

static int fill_command(struct root *root, enum rank_command_kind kind, const struct command_weights *weights,
			struct error *err)
{
	const struct layer_desc *layer = weights->layer;
	const struct blob origin = layer	      ? layer->origin
				   : weights->adapter ? weights->adapter->origin
						      : (struct blob){ "" };
	struct rank_command *command = &root->calls->command;

	if (!origin.data || origin.size > sizeof command->origin)
		return error_set(err, -EINVAL, "the other ranks cannot be told where these weights are");
	command->kind = kind;
	command->grid = root->grid;
	memcpy(command->origin, origin.data, origin.size);
	for (uint32_t e = 0; layer && e < layer->routed.count; e++) {
		command->owners[e] = layer->owners ? layer->owners[e] : e * root->grid.groups / layer->routed.count;
		if (command->owners[e] >= root->grid.groups)
			return error_set(err, -EINVAL, "expert %u is placed on rank %u, of %u", e, command->owners[e],
					 root->grid.groups);
	}
	return 0;
}

/* Makes all ranks execute a command at once, including this one. Their answers are left in root->calls, even if some
 * have failed. */
static int command_all(struct root *root, enum rank_command_kind kind, const struct command_weights *weights,
		       const struct rank_handle *handles, struct error *err)
{
	const size_t size = offsetof(struct rank_command, owners) +
			    (weights->layer ? weights->layer->routed.count : 0) * sizeof(uint16_t);
	struct error first = { 0 };

	for (uint32_t rank = 0; rank < root->n_ranks; rank++)
		root->calls[rank].answer = (struct rank_answer){ 0 };

	int r = fill_command(root, kind, weights, err);
	if (r < 0)
		return r;
	root->calls->command.handle = handles ? handles->handle : NULL;
	for (uint32_t rank = 1; rank < root->n_ranks; rank++) {
		struct rank_call *call = &root->calls[rank];

		memcpy(&call->command, &root->calls->command, size);
		call->command.handle = handles ? handles[rank].handle : NULL;
		link_receive(root->link, &call->back,
			     (struct message){ rank, TAG_ANSWER, &call->answer, sizeof call->answer });
		link_send(root->link, &call->out, (struct message){ rank, TAG_COMMAND, &call->command, size });
	}
	for (uint32_t rank = 1; rank < root->n_ranks; rank++)
		link_wait(root->link, &root->calls[rank].out, NULL);
	share_execute(&root->share, &root->calls->command, weights, &root->calls->answer);
	for (uint32_t rank = 0; rank < root->n_ranks; rank++)
		if (link_wait(root->link, &root->calls[rank].back, &first) == 0)
			root_note_failure(root, rank, &root->calls[rank].answer.failure, &first);
	if (first.code && err)
		*err = first;
	return first.code;
}

/* Copies each rank's new handle from its answer, and returns the bytes that all ranks together have loaded. */
static uint64_t take_handles(struct root *root, struct rank_handle *handles)
{
	uint64_t sum = 0;

	for (uint32_t rank = 0; rank < root->n_ranks; rank++) {
		handles[rank] = (struct rank_handle){ root->calls[rank].answer.handle, root->calls[rank].answer.bytes };
		root->stats[rank].weight_bytes += handles[rank].bytes;
		sum += handles[rank].bytes;
	}
	return sum;
}

static void unload_handles(struct root *root, enum rank_command_kind kind, const struct rank_handle *handles)
{
	command_all(root, kind, &(struct command_weights){ 0 }, handles, NULL);
	for (uint32_t rank = 0; rank < root->n_ranks; rank++)
		root->stats[rank].weight_bytes -= handles[rank].bytes;
}

/* Returns the largest needs among the answers of the ranks other than 0. */
static struct backend_need most_of_others(const struct root *root)
{
	struct backend_need most = { 0 };

	for (uint32_t rank = 1; rank < root->n_ranks; rank++) {
		most.weights = MAX(most.weights, root->calls[rank].answer.bytes);
		most.scratch = MAX(most.scratch, root->calls[rank].answer.scratch_bytes);
	}
	return most;
}

/* ---- Layers ---- */

/* Compares UUIDs and hosts. GPU numbers would not do, since a launcher may show each rank only its own GPU, as number
 * 0. */
static bool share_a_device(const struct root *root, uint32_t a, uint32_t b)
{
	static const uint8_t cpu[DEVICE_UUID_SIZE];
	const uint8_t *uuid = root->calls[a].answer.uuid;

	return memcmp(uuid, root->calls[b].answer.uuid, sizeof cpu) == 0 &&
	       (memcmp(uuid, cpu, sizeof cpu) != 0 || strcmp(root->stats[a].host, root->stats[b].host) == 0);
}

/* Ranks that share a device each count on an equal part of it. */
static uint64_t free_for_rank(const struct root *root, uint32_t rank)
{
	uint32_t sharers = 1;

	for (uint32_t other = 0; other < root->n_ranks; other++)
		sharers += other != rank && share_a_device(root, rank, other);
	return root->calls[rank].answer.bytes / sharers;
}

static int sharded_free_memory(struct backend *backend, uint64_t *ret, struct error *err)
{
	struct root *root = root_of(backend);

	int r = command_all(root, RANK_FREE_MEMORY, &(struct command_weights){ 0 }, NULL, err);
	*ret = UINT64_MAX;
	for (uint32_t rank = 0; rank < root->n_ranks; rank++)
		*ret = MIN(*ret, free_for_rank(root, rank));
	return r;
}

static struct layer_desc dense_of(const struct layer_desc *desc)
{
	struct layer_desc dense = *desc;

	dense.routed = (struct experts){ desc->routed.count, .pre_norm = desc->routed.pre_norm,
					 .post_norm = desc->routed.post_norm };
	return dense;
}

static int sharded_measure(struct backend *backend, const struct layer_desc *desc, struct backend_need *ret,
			   struct error *err)
{
	const struct layer_desc dense = dense_of(desc);
	struct root *root = root_of(backend);
	struct backend_need own = { 0 };

	int r = layer_check(desc, err);
	if (r == 0)
		r = root->dense->ops->measure(root->dense, &dense, &own, err);
	if (r == 0)
		r = command_all(root, RANK_MEASURE, &(struct command_weights){ desc }, NULL, err);
	if (r < 0)
		return r;

	const struct backend_need others = most_of_others(root);
	const struct layer_sizes sizes = layer_sizes(desc);

	own.weights += root->calls->answer.bytes;
	own.scratch += root->calls->answer.scratch_bytes + root_wave_layout(root, &sizes).size;
	*ret = (struct backend_need){ own.image, MAX(own.weights, others.weights), MAX(own.scratch, others.scratch) };
	return 0;
}

static void sharded_unload(struct backend *backend, struct backend_layer *base)
{
	struct sharded_layer *layer = container_of(base, struct sharded_layer, base);
	struct root *root = root_of(backend);

	unload_handles(root, RANK_UNLOAD, layer->handles);
	if (layer->dense) {
		root->stats->weight_bytes -= layer->dense->bytes;
		root->dense->ops->unload(root->dense, layer->dense);
	}
	free(layer->owners);
	free(layer->local_ids);
	free(layer);
}

static int load_dense(struct root *root, struct sharded_layer *layer, const struct layer_desc *desc,
		      const struct memory *image, struct error *err)
{
	const struct layer_desc dense = dense_of(desc);

	layer->changes_inputs = desc->latent || desc->routed.pre_norm;
	layer->owners = calloc(desc->routed.count, sizeof *layer->owners);
	layer->local_ids = calloc(desc->routed.count, sizeof *layer->local_ids);
	if (!layer->owners || !layer->local_ids)
		return error_no_memory(err);

	int r = root->dense->ops->load(root->dense, &dense, image, &layer->dense, err);
	if (r < 0)
		return r;
	layer->base = *layer->dense;
	layer->base.sizes = layer_sizes(desc);
	root->stats->weight_bytes += layer->dense->bytes;
	return 0;
}

static int load_shares(struct root *root, struct sharded_layer *layer, const struct layer_desc *desc, struct error *err)
{
	int32_t counts[SHARD_MAX_RANKS] = { 0 };

	int r = command_all(root, RANK_LOAD, &(struct command_weights){ desc }, NULL, err);
	layer->base.bytes += take_handles(root, layer->handles);
	if (r < 0)
		return r;
	for (uint32_t e = 0; e < desc->routed.count; e++) {
		layer->owners[e] = root->calls->command.owners[e];
		layer->local_ids[e] = counts[layer->owners[e]]++;
	}
	for (uint32_t rank = 0; rank < root->n_ranks; rank++)
		layer->base.rounds_inputs |= root->calls[rank].answer.rounds_inputs;
	layer->share_scratch = root->calls->answer.scratch_bytes;
	layer->other_scratch = most_of_others(root).scratch;
	return 0;
}

static int sharded_load(struct backend *backend, const struct layer_desc *desc, const struct memory *image,
			struct backend_layer **ret, struct error *err)
{
	struct root *root = root_of(backend);
	struct sharded_layer *layer = calloc(1, sizeof *layer + root->n_ranks * sizeof *layer->handles);
	if (!layer)
		return error_no_memory(err);

	int r = layer_check(desc, err);
	if (r == 0)
		r = load_dense(root, layer, desc, image, err);
	if (r == 0)
		r = load_shares(root, layer, desc, err);
	if (r == 0)
		*ret = &layer->base;
	else
		sharded_unload(backend, &layer->base);
	return r;
}

/* ---- Adapters ---- */

static void sharded_unload_adapter(struct backend *backend, struct backend_adapter *base)
{
	struct sharded_adapter *adapter = container_of(base, struct sharded_adapter, base);
	struct root *root = root_of(backend);

	unload_handles(root, RANK_UNLOAD_ADAPTER, adapter->handles);
	if (adapter->dense) {
		root->stats->weight_bytes -= adapter->dense->bytes;
		root->dense->ops->unload_adapter(root->dense, adapter->dense);
	}
	free(adapter);
}

static uint64_t sharded_measure_adapter(struct backend *backend, const struct backend_layer *layer,
					const struct adapter_desc *desc)
{
	struct backend *dense = root_of(backend)->dense;

	return dense->ops->measure_adapter(dense, container_of(layer, struct sharded_layer, base)->dense,
					   &(struct adapter_desc){ .shared = desc->shared });
}

static int sharded_load_adapter(struct backend *backend, const struct backend_layer *base,
				const struct adapter_desc *desc, const struct memory *image,
				struct backend_adapter **ret, struct error *err)
{
	const struct sharded_layer *layer = container_of(base, struct sharded_layer, base);
	struct root *root = root_of(backend);
	struct sharded_adapter *adapter = calloc(1, sizeof *adapter + root->n_ranks * sizeof *adapter->handles);
	if (!adapter)
		return error_no_memory(err);

	int r = root->dense->ops->load_adapter(root->dense, layer->dense,
					       &(struct adapter_desc){ .shared = desc->shared }, image, &adapter->dense,
					       err);
	if (r == 0) {
		adapter->base = *adapter->dense;
		adapter->updates_dense = updates_any(&desc->shared);
		root->stats->weight_bytes += adapter->base.bytes;
		r = command_all(root, RANK_LOAD_ADAPTER, &(struct command_weights){ .adapter = desc }, layer->handles,
				err);
		adapter->base.bytes += take_handles(root, adapter->handles);
	}
	if (r == 0)
		*ret = &adapter->base;
	else
		sharded_unload_adapter(backend, &adapter->base);
	return r;
}

/* ---- The whole ---- */

static void sharded_close(struct backend *backend)
{
	struct root *root = root_of(backend);

	share_close(&root->share);
	backend_close(root->dense, NULL);
	free(root->stats);
	free(root->calls);
	free(root);
}

static const struct backend_ops sharded_ops = {
	.close = sharded_close,
	.open_context = exchange_open,
	.free_memory = sharded_free_memory,
	.measure = sharded_measure,
	.load = sharded_load,
	.unload = sharded_unload,
	.use_tactics = backend_refuse_tactics,
	.measure_adapter = sharded_measure_adapter,
	.load_adapter = sharded_load_adapter,
	.unload_adapter = sharded_unload_adapter,
};

static int meet_ranks(struct root *root, const struct rank_setup *setup, struct error *err)
{
	struct error first = { 0 };

	for (uint32_t rank = 0; rank < root->n_ranks; rank++) {
		struct transfer transfer = { 0 };
		struct rank_greeting greeting;

		if (rank == 0)
			share_open(&root->share, setup, &greeting);
		else
			link_receive(root->link, &transfer,
				     (struct message){ rank, TAG_GREETING, &greeting, sizeof greeting });
		if (link_wait(root->link, &transfer, &first) < 0)
			break;
		memcpy(root->stats[rank].host, greeting.host, sizeof greeting.host);
		memcpy(root->stats[rank].device, greeting.device, sizeof greeting.device);
		if (greeting.build != setup->build)
			error_format(&greeting.failure, -EPROTO, "it runs another build of moed than rank 0 does");
		root_note_failure(root, rank, &greeting.failure, &first);
	}
	if (first.code && err)
		*err = first;
	return first.code;
}

int sharded_open(const struct rank_setup *setup, uint32_t slices, struct backend **ret, struct error *err)
{
	const uint32_t ranks = link_transport(setup->link)->size;

	if (ranks > SHARD_MAX_RANKS)
		return error_set(err, -E2BIG, "%u ranks are over the limit of %d", ranks, SHARD_MAX_RANKS);
	if (ranks % slices)
		return error_set(err, -EINVAL, "%u ranks do not form groups of %u tensor ranks", ranks, slices);

	struct root *root = calloc(1, sizeof *root);
	if (!root)
		return error_no_memory(err);
	root->link = setup->link;
	root->grid = (struct rank_grid){ ranks / slices, slices };
	root->n_ranks = ranks;
	root->max_rows = setup->options.max_rows;
	root->stats = calloc(ranks, sizeof *root->stats);
	root->calls = calloc(ranks, sizeof *root->calls);

	int r = root->stats && root->calls ? meet_ranks(root, setup, err) : error_no_memory(err);
	if (r == 0)
		r = setup->open(&setup->options, &root->dense, err);
	if (r != 0) {
		sharded_close(&root->base);
		return r;
	}
	root->base = *root->dense;
	root->base.ops = &sharded_ops;
	root->base.tactics = 0;
	root->base.ranks = root->stats;
	root->base.n_ranks = ranks;
	root->base.n_groups = root->grid.groups;
	snprintf(root->base.description, sizeof root->base.description, "%u rank%s, %u by %u; here %.90s", ranks,
		 ranks == 1 ? "" : "s", root->grid.groups, slices, root->dense->description);
	*ret = &root->base;
	return 0;
}
