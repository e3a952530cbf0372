#include "tests/bench/in_process.h"

#include <stdlib.h>
#include <string.h>

#include "checkpoint/checkpoint.h"
#include "kernels/backend.h"

struct in_process {
	struct backend *backend;
	struct context *context;
	uint64_t expert_bytes;
	size_t n_layers;
	struct backend_layer *layers[CHECKPOINT_MAX_LAYERS];
};

static enum layer_mode mode_named(const char *activations)
{
	if (strcmp(activations, "quantized") == 0)
		return LAYER_QUANTIZED_ACTIVATIONS;
	return strcmp(activations, "bf16") == 0 ? LAYER_BF16_ACTIVATIONS : LAYER_EXACT;
}

static int load_layers(struct in_process *model, struct checkpoint *checkpoint, enum layer_mode mode, struct error *err)
{
	const uint32_t *numbers = model_config_layers(checkpoint_config(checkpoint), &model->n_layers);
	int r = 0;

	for (size_t i = 0; r == 0 && i < model->n_layers; i++) {
		struct checkpoint_layer *source;

		r = checkpoint_layer_open_as(checkpoint, numbers[i], mode, &source, err);
		if (r < 0)
			return r;
		model->expert_bytes = layer_footprint(&source->desc).routed.bytes / source->desc.routed.count;
		r = backend_load(model->backend, model->context, &source->desc, &model->layers[i], err);
		checkpoint_layer_close(source);
	}
	return r;
}

int in_process_open(const char *name, const char *activations, uint32_t max_rows, struct in_process **ret,
		    struct error *err)
{
	struct in_process *model = calloc(1, sizeof *model);
	struct checkpoint *checkpoint = NULL;

	if (!model)
		return error_no_memory(err);

	int r = cpu_backend_open(&(struct backend_options){ max_rows }, &model->backend, err);
	if (r == 0)
		r = model->backend->ops->open_context(model->backend, &model->context, err);
	if (r == 0)
		r = checkpoint_open(name, &checkpoint, err);
	if (r == 0)
		r = load_layers(model, checkpoint, mode_named(activations), err);
	checkpoint_close(checkpoint);
	if (r == 0)
		*ret = model;
	else
		in_process_close(model);
	return r;
}

void in_process_close(struct in_process *model)
{
	if (!model)
		return;
	for (size_t i = 0; i < model->n_layers; i++)
		backend_unload(model->backend, model->layers[i]);
	backend_close(model->backend, model->context);
	free(model);
}

const char *in_process_describe(const struct in_process *model)
{
	return model->backend->description;
}

uint64_t in_process_expert_bytes(const struct in_process *model)
{
	return model->expert_bytes;
}

int in_process_run(struct in_process *model, uint32_t layer, uint32_t rows, uint32_t top_k, const float *x,
		   const int32_t *ids, const float *weights, float *y, struct error *err)
{
	const uint64_t stride = model->layers[layer]->sizes.expert_hidden * sizeof *x;
	struct segment segment = {
		.op = OP_EXPERTS,
		.rows = rows,
		.top_k = top_k,
		.x = { DTYPE_F32, (uintptr_t)x, stride },
		.y = { DTYPE_F32, (uintptr_t)y, stride },
		.ids = { DTYPE_I32, (uintptr_t)ids, top_k * sizeof *ids },
		.weights = { DTYPE_F32, (uintptr_t)weights, top_k * sizeof *weights },
	};

	return context_run(model->context, model->layers[layer], &segment, 1, err);
}
