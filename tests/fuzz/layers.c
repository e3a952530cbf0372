#include "tests/fuzz/layers.h"

#include "common/util.h"
#include "kernels/backend.h"

#define MAX_LAYERS 2

static struct backend *backend;
static struct context *context;

void layers_start(void)
{
	require(cpu_backend_open(&(struct backend_options){ .max_rows = 1, .threads = 1 }, &backend, NULL) == 0);
	require(backend->ops->open_context(backend, &context, NULL) == 0);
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

void layers_load(const char *name, enum layer_mode mode)
{
	struct checkpoint *checkpoint;
	struct error err = { 0 };
	size_t n;

	if (refused(checkpoint_open(name, &checkpoint, &err), &err))
		return;

	const uint32_t *numbers = model_config_layers(checkpoint_config(checkpoint), &n);
	require(n > 0);
	for (size_t i = 0; i < MIN(n, MAX_LAYERS); i++)
		load_layer(checkpoint, numbers[i], mode);
	checkpoint_close(checkpoint);
}
