#include "kernels/shard/share.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "kernels/arena.h"
#include "kernels/check.h"

struct stage_layout stage_layout(uint64_t rows, uint32_t columns)
{
	struct stage_layout at = { .room = rows * columns * sizeof(float) };
	struct arena arena = { 0 };

	for (size_t lane = 0; lane < ARRAY_SIZE(at.inputs); lane++) {
		at.inputs[lane] = arena_reserve(&arena, 1, at.room, CACHE_LINE);
		at.sums[lane] = arena_reserve(&arena, 1, at.room, CACHE_LINE);
	}
	at.size = arena.used;
	return at;
}

int share_open(struct share *share, const struct rank_setup *setup, struct greeting *ret_greeting)
{
	const struct transport *transport = link_transport(setup->link);
	struct backend_options options = setup->options;
	struct greeting *greeting = ret_greeting;

	*share = (struct share){ .rank = transport->rank };
	*greeting = (struct greeting){ setup->build };
	gethostname(greeting->host, sizeof greeting->host - 1);
	options.max_rows = WAVE_ROWS;
	greeting->failure.code = setup->open(&options, &share->backend, &greeting->failure);
	if (greeting->failure.code == 0) {
		snprintf(greeting->device, sizeof greeting->device, "%s", share->backend->device);
		share->stages =
			(struct stages){ share->backend, transport->takes_gpu_memory && share->backend->ops->allocate };
	}
	return greeting->failure.code;
}

void share_close(struct share *share)
{
	if (share->backend)
		share->backend->ops->close(share->backend);
}

/* ---- Orders ---- */

static void unload(struct share *share, struct share_layer *layer)
{
	if (!layer)
		return;
	if (layer->weights)
		share->backend->ops->unload(share->backend, layer->weights);
	stage_put(&share->stages, layer->stage);
	cut_free(&layer->cut);
	free(layer->notes);
	free(layer);
}

/* Rank 0 works in the stage of the whole layer, and needs none for its share. */
static uint64_t stage_size(const struct share *share, const struct layer_desc *part)
{
	return share->rank ? stage_layout(WAVE_ROWS, part->hidden).size : 0;
}

static int measure(struct share *share, const struct layer_desc *part, struct answer *answer)
{
	struct backend_need need = { 0 };

	int r = share->backend->ops->measure(share->backend, part, &need, &answer->failure);
	answer->bytes = need.weights;
	answer->scratch_bytes = need.scratch + stage_size(share, part);
	return r;
}

static int load(struct share *share, struct share_layer *layer, const struct layer_desc *part, struct blob notes,
		struct answer *answer)
{
	struct error *err = &answer->failure;

	layer->hidden = part->hidden;
	if (notes.size && !(layer->notes = malloc(notes.size)))
		return error_no_memory(err);
	if (notes.size)
		memcpy(layer->notes, notes.data, notes.size);

	int r = share->rank ? stage_take(&share->stages, stage_size(share, part), &layer->stage, err) : 0;
	if (r == 0)
		r = share->backend->ops->load(share->backend, part, &layer->weights, err);
	if (r != 0)
		return r;
	answer->handle = layer;
	answer->bytes = layer->weights->bytes;
	answer->scratch_bytes = share->backend->scratch_bytes + stage_size(share, part);
	answer->integer_inputs = layer->weights->integer_inputs;
	return 0;
}

static int measure_or_load(struct share *share, const struct order *order, const struct subject *subject,
			   struct answer *answer)
{
	struct share_layer *layer = calloc(1, sizeof *layer);
	struct error *err = &answer->failure;
	struct cuttings *cuttings = NULL;
	struct layer_desc part;

	if (!layer)
		return error_no_memory(err);

	int r = layer_check(subject->layer, err);
	if (r == 0)
		r = cut_plan(&layer->cut, subject->layer, order->owners, order->grid, share->rank, err);
	if (r == 0 && layer->cut.count && (r = cut_layer(&layer->cut, subject->layer, &cuttings, &part, err)) == 0)
		r = order->kind == ORDER_LOAD ? load(share, layer, &part, subject->notes, answer)
					      : measure(share, &part, answer);
	cuttings_free(cuttings);
	if (answer->handle != layer)
		unload(share, layer);
	return r;
}

static int load_adapter(struct share *share, const struct share_layer *layer, const struct adapter_desc *whole,
			struct answer *answer)
{
	struct cuttings *cuttings = NULL;
	struct backend_adapter *adapter;
	struct adapter_desc part;

	if (!layer || !updates_any(&whole->routed))
		return 0;

	int r = cut_adapter(&layer->cut, whole, &cuttings, &part, &answer->failure);
	if (r == 0)
		r = share->backend->ops->load_adapter(share->backend, layer->weights, &part, &adapter,
						      &answer->failure);
	if (r == 0) {
		answer->handle = adapter;
		answer->bytes = adapter->bytes;
	}
	cuttings_free(cuttings);
	return r;
}

void share_obey(struct share *share, const struct order *order, const struct subject *subject, struct answer *answer)
{
	struct backend *backend = share->backend;
	int r = 0;

	*answer = (struct answer){ 0 };
	switch (order->kind) {
	case ORDER_FREE_MEMORY:
		r = backend->ops->free_memory(backend, &answer->bytes, &answer->failure);
		memcpy(answer->uuid, backend->uuid, sizeof answer->uuid);
		break;
	case ORDER_MEASURE:
	case ORDER_LOAD:
		r = measure_or_load(share, order, subject, answer);
		break;
	case ORDER_UNLOAD:
		unload(share, order->handle);
		break;
	case ORDER_LOAD_ADAPTER:
		r = load_adapter(share, order->handle, subject->adapter, answer);
		break;
	case ORDER_UNLOAD_ADAPTER:
		if (order->handle)
			backend->ops->unload_adapter(backend, order->handle);
		break;
	}
	answer->failure.code = r;
}

/* ---- Waves ---- */

void share_run(struct share *share, const struct wave *wave, uint64_t wave_address, uint64_t inputs, uint64_t sums,
	       struct outcome *outcome)
{
	const struct share_layer *layer = wave->layer;
	const uint64_t start = now_ns();
	struct segment segment = {
		.op = OP_EXPERTS,
		.rows = wave->rows,
		.top_k = wave->top_k,
		.x = { wave->dtype, inputs, layer->hidden * dtype_size(wave->dtype) },
		.y = { DTYPE_F32, sums, layer->hidden * sizeof(float) },
		.ids = { DTYPE_I32, wave_address + wave_ids_at(wave), wave->top_k * sizeof(int32_t) },
		.weights = { DTYPE_F32, wave_address + wave_weights_at(wave), wave->top_k * sizeof(float) },
		.adapters = wave->adapted ? wave->adapters : NULL,
	};

	outcome->failure.code =
		wave->rows ? share->backend->ops->run(share->backend, layer->weights, &segment, 1, &outcome->failure)
			   : 0;
	outcome->busy_ns = now_ns() - start;
}
