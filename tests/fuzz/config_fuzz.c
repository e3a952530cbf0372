/* The input is a byte that chooses a case's weights, and then a config.json for them. What is accepted is loaded. */
#include "tests/fuzz/layers.h"

static struct replica *replicas;
static size_t n_replicas;

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	n_replicas = replicas_make("*/model", "config.json", &replicas);
	layers_start();
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	if (size == 0)
		return 0;
	input_as_file(data + 1, size - 1);
	layers_load(replicas[data[0] % n_replicas].folder, size % 2 ? LAYER_EXACT : LAYER_QUANTIZED_ACTIVATIONS);
	return 0;
}
