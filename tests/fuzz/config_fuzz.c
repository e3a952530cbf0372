/* The input is a byte that chooses a case's weights, and then a config.json for them. What is accepted is loaded. */
#include "checkpoint/checkpoint.h"
#include "common/util.h"
#include "kernels/backend.h"
#include "tests/fuzz/fuzz.h"

#define MAX_LAYERS 2

static struct replica *replicas;
static size_t n_replicas;
static struct backend *backend;
static struct context *context;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	n_replicas = replicas_make("*/model", "config.json", &replicas);
	require(cpu_backend_open(&(struct backend_options){ .max_rows = 1, .threads = 1 }, &backend, NULL) == 0);
	require(backend->ops->open_context(backend, &context, NULL) == 0);
	return 0;
}

static void load_layer(struct checkpoint *checkpoint, uint32_t number, enum layer_mode mode)
{
	struct checkpoint_layer *layer;
	struct backend_layer *loaded;
	struct error err = { 0 };

	if (refused(checkpoint_layer_open_as(checkpoint, number, mode, &layer, &err), &err))
		return;
	if (!refused(backend_load(backend, context, &layer->desc, &loaded, &err), &err))
		backend_unload(backend, loaded);
	checkpoint_layer_close(layer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct checkpoint *checkpoint;
	struct error err = { 0 };
	size_t n;

	if (size == 0)
		return 0;
	input_as_file(data + 1, size - 1);
	if (refused(checkpoint_open(replicas[data[0] % n_replicas].folder, &checkpoint, &err), &err))
		return 0;

	const uint32_t *numbers = model_config_layers(checkpoint_config(checkpoint), &n);
	require(n > 0);
	for (size_t i = 0; i < MIN(n, MAX_LAYERS); i++)
		load_layer(checkpoint, numbers[i], size % 2 ? LAYER_EXACT : LAYER_QUANTIZED_ACTIVATIONS);
	checkpoint_close(checkpoint);
	return 0;
}
