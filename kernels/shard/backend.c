/* The sharded back end on rank 0: its entry points, and the orders by which every rank keeps step with them. */
#include <stdio.h>
#include <stdlib.h>

#include "kernels/shard/root.h"

/* An order on its way to one rank, and its answer. */
struct errand {
	struct order order;
	struct answer answer;
	struct transfer out, back;
};

static struct root *root_of(struct backend *backend)
{
	return container_of(backend, struct root, base);
}

void root_note_failure(const struct root *root, uint32_t rank, const struct error *failure, struct error *first)
{
	if (failure->code == 0 || (first->code && (failure->code != -ENOTRECOVERABLE || first->code == failure->code)))
		return;
	*first = *failure;
	if (rank)
		error_prefix(first, "rank %u on %s", rank, root->stats[rank].host);
}

/* ---- Orders ---- */

static int fill_order(struct root *root, enum order_kind kind, const struct subject *subject, struct error *err)
{
	const struct layer_desc *layer = subject->layer;
	const struct blob origin = layer	      ? layer->origin
				   : subject->adapter ? subject->adapter->origin
						      : (struct blob){ "" };
	struct order *order = &root->errands->order;

	if (!origin.data || origin.size > sizeof order->origin)
		return error_set(err, -EINVAL, "the other ranks cannot be told where these weights are");
	order->kind = kind;
	order->grid = root->grid;
	memcpy(order->origin, origin.data, origin.size);
	for (uint32_t e = 0; layer && e < layer->routed.count; e++) {
		order->owners[e] = layer->owners ? layer->owners[e] : e * root->grid.groups / layer->routed.count;
		if (order->owners[e] >= root->grid.groups)
			return error_set(err, -EINVAL, "expert %u is placed on rank %u, of %u", e, order->owners[e],
					 root->grid.groups);
	}
	return 0;
}

/* Has all ranks obey at once, this one too. Their answers are in the errands, even if some have failed. */
static int order_all(struct root *root, enum order_kind kind, const struct subject *subject,
		     const struct holder *holders, struct error *err)
{
	const size_t size =
		offsetof(struct order, owners) + (subject->layer ? subject->layer->routed.count : 0) * sizeof(uint16_t);
	struct error first = { 0 };

	for (uint32_t rank = 0; rank < root->n_ranks; rank++)
		root->errands[rank].answer = (struct answer){ 0 };

	int r = fill_order(root, kind, subject, err);
	if (r < 0)
		return r;
	root->errands->order.handle = holders ? holders->handle : NULL;
	for (uint32_t rank = 1; rank < root->n_ranks; rank++) {
		struct errand *errand = &root->errands[rank];

		memcpy(&errand->order, &root->errands->order, size);
		errand->order.handle = holders ? holders[rank].handle : NULL;
		link_receive(root->link, &errand->back,
			     (struct message){ rank, TAG_ANSWER, &errand->answer, sizeof errand->answer });
		link_send(root->link, &errand->out, (struct message){ rank, TAG_ORDER, &errand->order, size });
	}
	for (uint32_t rank = 1; rank < root->n_ranks; rank++)
		link_wait(root->link, &root->errands[rank].out, NULL);
	share_obey(&root->share, &root->errands->order, subject, &root->errands->answer);
	for (uint32_t rank = 0; rank < root->n_ranks; rank++)
		if (link_wait(root->link, &root->errands[rank].back, &first) == 0)
			root_note_failure(root, rank, &root->errands[rank].answer.failure, &first);
	if (first.code && err)
		*err = first;
	return first.code;
}

/* Notes what each rank has loaded, and returns the sum. */
static uint64_t take_holdings(struct root *root, struct holder *holders)
{
	uint64_t sum = 0;

	for (uint32_t rank = 0; rank < root->n_ranks; rank++) {
		holders[rank] = (struct holder){ root->errands[rank].answer.handle, root->errands[rank].answer.bytes };
		root->stats[rank].weight_bytes += holders[rank].bytes;
		sum += holders[rank].bytes;
	}
	return sum;
}

static void drop_holdings(struct root *root, enum order_kind kind, const struct holder *holders)
{
	order_all(root, kind, &(struct subject){ 0 }, holders, NULL);
	for (uint32_t rank = 0; rank < root->n_ranks; rank++)
		root->stats[rank].weight_bytes -= holders[rank].bytes;
}

/* Of the rank that needs most, with `own` added to rank 0's. */
static struct backend_need largest_need(const struct root *root, struct backend_need own)
{
	own.weights += root->errands->answer.bytes;
	own.scratch += root->errands->answer.scratch_bytes;
	for (uint32_t rank = 1; rank < root->n_ranks; rank++) {
		own.weights = MAX(own.weights, root->errands[rank].answer.bytes);
		own.scratch = MAX(own.scratch, root->errands[rank].answer.scratch_bytes);
	}
	return own;
}

/* ---- Layers ---- */

/* A GPU's number does not tell: a launcher may show each rank only its own, as number 0. */
static bool share_a_device(const struct root *root, uint32_t a, uint32_t b)
{
	static const uint8_t cpu[DEVICE_UUID_SIZE];
	const uint8_t *uuid = root->errands[a].answer.uuid;

	return memcmp(uuid, root->errands[b].answer.uuid, sizeof cpu) == 0 &&
	       (memcmp(uuid, cpu, sizeof cpu) != 0 || strcmp(root->stats[a].host, root->stats[b].host) == 0);
}

/* Ranks that share a device each count on an equal part of it. */
static uint64_t free_for_rank(const struct root *root, uint32_t rank)
{
	uint32_t sharers = 1;

	for (uint32_t other = 0; other < root->n_ranks; other++)
		sharers += other != rank && share_a_device(root, rank, other);
	return root->errands[rank].answer.bytes / sharers;
}

static int sharded_free_memory(struct backend *backend, uint64_t *ret, struct error *err)
{
	struct root *root = root_of(backend);

	int r = order_all(root, ORDER_FREE_MEMORY, &(struct subject){ 0 }, NULL, err);
	*ret = UINT64_MAX;
	for (uint32_t rank = 0; rank < root->n_ranks; rank++) {
		const uint64_t bytes = free_for_rank(root, rank);

		*ret = MIN(*ret, bytes);
	}
	return r;
}

static struct layer_desc trunk_of(const struct layer_desc *desc)
{
	struct layer_desc trunk = *desc;

	trunk.is_trunk = true;
	trunk.routed = (struct experts){ desc->routed.count, .pre_norm = desc->routed.pre_norm,
					 .post_norm = desc->routed.post_norm };
	return trunk;
}

static uint64_t stage_size(const struct root *root, const struct layer_desc *desc)
{
	return root_stage_layout(root, desc->router.top_k, layer_expert_hidden(desc)).size;
}

static int sharded_measure(struct backend *backend, const struct layer_desc *desc, struct backend_need *ret,
			   struct error *err)
{
	const struct layer_desc trunk = trunk_of(desc);
	struct root *root = root_of(backend);
	struct backend_need own = { 0 };

	int r = layer_check(desc, err);
	if (r == 0)
		r = root->trunk->ops->measure(root->trunk, &trunk, &own, err);
	if (r == 0)
		r = order_all(root, ORDER_MEASURE, &(struct subject){ desc }, NULL, err);
	if (r < 0)
		return r;
	own.scratch += stage_size(root, desc);
	*ret = largest_need(root, own);
	return 0;
}

static void sharded_unload(struct backend *backend, struct backend_layer *base)
{
	struct sharded_layer *layer = container_of(base, struct sharded_layer, base);
	struct root *root = root_of(backend);

	drop_holdings(root, ORDER_UNLOAD, layer->holders);
	if (layer->trunk) {
		root->stats->weight_bytes -= layer->trunk->bytes;
		root->trunk->ops->unload(root->trunk, layer->trunk);
	}
	stage_put(&root->stages, layer->stage);
	free(layer->owners);
	free(layer->local_ids);
	free(layer);
}

static int load_trunk(struct root *root, struct sharded_layer *layer, const struct layer_desc *desc, struct error *err)
{
	const struct layer_desc trunk = trunk_of(desc);

	layer->sizes = layer_sizes(desc);
	layer->top_k = desc->router.top_k;
	layer->changes_inputs = desc->latent || desc->routed.pre_norm;
	layer->owners = calloc(desc->routed.count, sizeof *layer->owners);
	layer->local_ids = calloc(desc->routed.count, sizeof *layer->local_ids);
	if (!layer->owners || !layer->local_ids)
		return error_no_memory(err);

	int r = root->trunk->ops->load(root->trunk, &trunk, &layer->trunk, err);
	if (r < 0)
		return r;
	layer->base = *layer->trunk;
	root->stats->weight_bytes += layer->trunk->bytes;
	return stage_take(&root->stages, stage_size(root, desc), &layer->stage, err);
}

static int load_shares(struct root *root, struct sharded_layer *layer, const struct layer_desc *desc, struct error *err)
{
	int32_t counts[SHARD_MAX_RANKS] = { 0 };

	int r = order_all(root, ORDER_LOAD, &(struct subject){ desc }, NULL, err);
	layer->base.bytes += take_holdings(root, layer->holders);
	if (r < 0)
		return r;
	for (uint32_t e = 0; e < desc->routed.count; e++) {
		layer->owners[e] = root->errands->order.owners[e];
		layer->local_ids[e] = counts[layer->owners[e]]++;
	}
	for (uint32_t rank = 0; rank < root->n_ranks; rank++)
		layer->base.integer_inputs |= root->errands[rank].answer.integer_inputs;

	const struct backend_need own = { .scratch = root->trunk->scratch_bytes + layer->stage->memory.size };
	root->base.scratch_bytes = largest_need(root, own).scratch;
	return 0;
}

static int sharded_load(struct backend *backend, const struct layer_desc *desc, struct backend_layer **ret,
			struct error *err)
{
	struct root *root = root_of(backend);
	struct sharded_layer *layer = calloc(1, sizeof *layer + root->n_ranks * sizeof *layer->holders);
	if (!layer)
		return error_no_memory(err);

	int r = layer_check(desc, err);
	if (r == 0)
		r = load_trunk(root, layer, desc, err);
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

	drop_holdings(root, ORDER_UNLOAD_ADAPTER, adapter->holders);
	if (adapter->trunk) {
		root->stats->weight_bytes -= adapter->trunk->bytes;
		root->trunk->ops->unload_adapter(root->trunk, adapter->trunk);
	}
	free(adapter);
}

static int sharded_load_adapter(struct backend *backend, const struct backend_layer *base,
				const struct adapter_desc *desc, struct backend_adapter **ret, struct error *err)
{
	const struct sharded_layer *layer = container_of(base, struct sharded_layer, base);
	struct root *root = root_of(backend);
	struct sharded_adapter *adapter = calloc(1, sizeof *adapter + root->n_ranks * sizeof *adapter->holders);
	if (!adapter)
		return error_no_memory(err);

	int r = adapter_check(&layer->sizes, desc, err);
	if (r == 0 && updates_any(&desc->shared))
		r = root->trunk->ops->load_adapter(root->trunk, layer->trunk,
						   &(struct adapter_desc){ .shared = desc->shared }, &adapter->trunk,
						   err);
	if (r == 0) {
		adapter->base.bytes = adapter->trunk ? adapter->trunk->bytes : 0;
		root->stats->weight_bytes += adapter->base.bytes;
		r = order_all(root, ORDER_LOAD_ADAPTER, &(struct subject){ .adapter = desc }, layer->holders, err);
		adapter->base.bytes += take_holdings(root, adapter->holders);
	}
	if (r == 0)
		*ret = &adapter->base;
	else
		sharded_unload_adapter(backend, &adapter->base);
	return r;
}

/* ---- Batches ---- */

static int sharded_run(struct backend *backend, const struct backend_layer *base, struct segment *segments,
		       size_t n_segments, struct error *err)
{
	struct root *root = root_of(backend);
	uint64_t rows = 0;

	root->layer = container_of(base, struct sharded_layer, base);
	root->given = segments;
	for (size_t i = 0; i < n_segments; rows += segments[i++].rows) {
		if (i == BATCH_MAX_SEGMENTS || rows + segments[i].rows > root->max_rows)
			return error_set(err, -EINVAL, "a batch has at most %d segments and %u rows",
					 BATCH_MAX_SEGMENTS, root->max_rows);
		root->segments[i] = segments[i];
		if (!segments[i].adapters)
			continue;
		root->segments[i].adapters = root->trunk_adapters + rows;
		for (uint32_t row = 0; row < segments[i].rows; row++) {
			const struct backend_adapter *adapter = segments[i].adapters[row];

			root->trunk_adapters[rows + row] =
				adapter ? container_of(adapter, struct sharded_adapter, base)->trunk : NULL;
		}
	}

	int r = root->trunk->ops->run(root->trunk, root->layer->trunk, root->segments, n_segments, err);
	for (size_t i = 0; r == 0 && i < n_segments; i++)
		segment_take_results(&segments[i], &root->segments[i]);
	return r;
}

/* ---- The whole ---- */

static void sharded_close(struct backend *backend)
{
	struct root *root = root_of(backend);

	courier_close(root);
	share_close(&root->share);
	if (root->trunk)
		root->trunk->ops->close(root->trunk);
	free(root->stats);
	free(root->errands);
	free(root->trunk_adapters);
	free(root);
}

static const struct backend_ops sharded_ops = {
	.close = sharded_close,
	.free_memory = sharded_free_memory,
	.measure = sharded_measure,
	.load = sharded_load,
	.unload = sharded_unload,
	.load_adapter = sharded_load_adapter,
	.unload_adapter = sharded_unload_adapter,
	.run = sharded_run,
};

static int meet_ranks(struct root *root, const struct rank_setup *setup, struct error *err)
{
	struct error first = { 0 };

	for (uint32_t rank = 0; rank < root->n_ranks; rank++) {
		struct transfer transfer = { 0 };
		struct greeting greeting;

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

static int set_up(struct root *root, const struct rank_setup *setup, struct error *err)
{
	struct backend_options options = setup->options;

	root->stats = calloc(root->n_ranks, sizeof *root->stats);
	root->errands = calloc(root->n_ranks, sizeof *root->errands);
	root->trunk_adapters = calloc(root->max_rows, sizeof(struct backend_adapter *));
	if (!root->stats || !root->errands || !root->trunk_adapters)
		return error_no_memory(err);
	options.exchange = &root->exchange;

	int r = meet_ranks(root, setup, err);
	if (r == 0)
		r = setup->open(&options, &root->trunk, err);
	if (r != 0)
		return r;
	root->stages = (struct stages){ root->trunk, root->share.stages.on_device };
	return courier_open(root, err);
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
	root->exchange.run = courier_run;

	int r = set_up(root, setup, err);
	if (r != 0) {
		sharded_close(&root->base);
		return r;
	}
	root->base = *root->trunk;
	root->base.ops = &sharded_ops;
	root->base.tactics = 0;
	root->base.ranks = root->stats;
	root->base.n_ranks = ranks;
	root->base.n_groups = root->grid.groups;
	snprintf(root->base.description, sizeof root->base.description, "%u ranks, %u by %u; here %.90s", ranks,
		 root->grid.groups, slices, root->trunk->description);
	*ret = &root->base;
	return 0;
}

struct backend *sharded_trunk(struct backend *backend)
{
	return root_of(backend)->trunk;
}
