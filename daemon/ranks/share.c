#include "daemon/ranks/share.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/arena.h"

struct wave_layout wave_layout(uint64_t rows, uint32_t columns)
{
	struct wave_layout at = { .room = rows * columns * sizeof(float) };
	struct arena arena = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(at.inputs); i++) {
		at.inputs[i] = arena_reserve(&arena, 1, at.room, CACHE_LINE);
		at.sums[i] = arena_reserve(&arena, 1, at.room, CACHE_LINE);
	}
	at.size = arena.used;
	return at;
}

int share_open(struct rank_share *share, const struct rank_setup *setup, struct rank_greeting *greeting)
{
	const struct transport *transport = link_transport(setup->link);
	struct backend_options options = setup->options;

	*share = (struct rank_share){ .rank = transport->rank };
	*greeting = (struct rank_greeting){ setup->build };
	gethostname(greeting->host, sizeof greeting->host - 1);
	options.max_rows = WAVE_ROWS;

	int r = setup->open(&options, &share->backend, &greeting->failure);
	if (r == 0) {
		struct device *device = share->backend->device;

		snprintf(greeting->device, sizeof greeting->device, "%s", device->name);
		share->rows = scratch_new(device, !transport->takes_gpu_memory);
		r = share->backend->ops->open_context(share->backend, &share->context, &greeting->failure);
	}
	return greeting->failure.code = r;
}

void share_close(struct rank_share *share)
{
	scratch_free(&share->rows);
	backend_close(share->backend, share->context);
}

/* ---- Commands ---- */

static void unload(struct rank_share *share, struct share_layer *layer)
{
	if (!layer)
		return;
	backend_unload(share->backend, layer->weights);
	cut_free(&layer->cut);
	free(layer->notes);
	free(layer);
}

/* Rank 0 holds the waves of all ranks, and reserves for those itself. */
static uint64_t wave_bytes(const struct rank_share *share, const struct layer_desc *part)
{
	return share->rank ? wave_layout(WAVE_ROWS, part->hidden).size : 0;
}

static int measure(struct rank_share *share, const struct layer_desc *part, struct rank_answer *answer)
{
	struct backend_need need = { 0 };

	int r = share->backend->ops->measure(share->backend, part, &need, &answer->failure);
	answer->bytes = need.weights;
	answer->scratch_bytes = need.scratch + wave_bytes(share, part);
	return r;
}

static int load(struct rank_share *share, struct share_layer *layer, const struct layer_desc *part, struct blob notes,
		struct rank_answer *answer)
{
	struct error *err = &answer->failure;

	if (notes.size && !(layer->notes = malloc(notes.size)))
		return error_no_memory(err);
	if (notes.size)
		memcpy(layer->notes, notes.data, notes.size);

	int r = scratch_reserve(&share->rows, wave_bytes(share, part), err);
	if (r == 0)
		r = backend_load(share->backend, share->context, part, &layer->weights, err);
	if (r != 0)
		return r;
	answer->handle = layer;
	answer->bytes = layer->weights->bytes;
	answer->scratch_bytes = share->context->scratch_bytes + wave_bytes(share, part);
	answer->rounds_inputs = layer->weights->rounds_inputs;
	return 0;
}

static int measure_or_load(struct rank_share *share, const struct rank_command *command,
			   const struct command_weights *weights, struct rank_answer *answer)
{
	struct share_layer *layer = calloc(1, sizeof *layer);
	struct error *err = &answer->failure;
	struct pool pool = { 0 };
	struct layer_desc part;

	if (!layer)
		return error_no_memory(err);

	int r = layer_check(weights->layer, err);
	if (r == 0)
		r = cut_plan(&layer->cut, weights->layer, command->owners, command->grid, share->rank, err);
	if (r == 0 && layer->cut.count && (r = cut_layer(&layer->cut, weights->layer, &pool, &part, err)) == 0)
		r = command->kind == RANK_LOAD ? load(share, layer, &part, weights->notes, answer)
					       : measure(share, &part, answer);
	pool_free(&pool);
	if (answer->handle != layer)
		unload(share, layer);
	return r;
}

static int load_adapter(struct rank_share *share, const struct share_layer *layer, const struct adapter_desc *whole,
			struct rank_answer *answer)
{
	struct pool pool = { 0 };
	struct backend_adapter *adapter;
	struct adapter_desc part;

	if (!layer || !updates_any(&whole->routed))
		return 0;

	int r = cut_adapter(&layer->cut, whole, &pool, &part, &answer->failure);
	if (r == 0)
		r = backend_load_adapter(share->backend, layer->weights, &part, &adapter, &answer->failure);
	if (r == 0) {
		answer->handle = adapter;
		answer->bytes = adapter->bytes;
	}
	pool_free(&pool);
	return r;
}

void share_execute(struct rank_share *share, const struct rank_command *command, const struct command_weights *weights,
		   struct rank_answer *answer)
{
	struct backend *backend = share->backend;
	int r = 0;

	*answer = (struct rank_answer){ 0 };
	switch (command->kind) {
	case RANK_FREE_MEMORY:
		r = backend->ops->free_memory(backend, &answer->bytes, &answer->failure);
		memcpy(answer->uuid, backend->device->uuid, sizeof answer->uuid);
		break;
	case RANK_MEASURE:
	case RANK_LOAD:
		r = measure_or_load(share, command, weights, answer);
		break;
	case RANK_UNLOAD:
		unload(share, command->handle);
		break;
	case RANK_LOAD_ADAPTER:
		r = load_adapter(share, command->handle, weights->adapter, answer);
		break;
	case RANK_UNLOAD_ADAPTER:
		backend_unload_adapter(backend, command->handle);
		break;
	}
	answer->failure.code = r;
}

/* ---- Waves ---- */

void share_run(struct rank_share *share, const struct wave *wave, uint64_t wave_address, uint64_t inputs, uint64_t sums,
	       struct wave_result *outcome)
{
	const struct share_layer *layer = wave->layer;
	const uint64_t start = now_ns(), hidden = layer->weights->sizes.hidden;
	struct segment segment = {
		.op = OP_EXPERTS,
		.rows = wave->rows,
		.top_k = wave->top_k,
		.x = { wave->dtype, inputs, hidden * dtype_size(wave->dtype) },
		.y = { DTYPE_F32, sums, hidden * sizeof(float) },
		.ids = { DTYPE_I32, wave_address + wave_ids_at(wave), wave->top_k * sizeof(int32_t) },
		.weights = { DTYPE_F32, wave_address + wave_weights_at(wave), wave->top_k * sizeof(float) },
		.adapters = wave->adapted ? wave->adapters : NULL,
	};

	outcome->failure.code =
		wave->rows ? context_run(share->context, layer->weights, &segment, 1, &outcome->failure) : 0;
	outcome->busy_ns = now_ns() - start;
}
