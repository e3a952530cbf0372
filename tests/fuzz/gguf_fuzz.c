/* The input is a GGUF file. The tensors of a header that is accepted must lie within it, and its layers are loaded. */
#include "checkpoint/container/gguf_header.h"
#include "tests/fuzz/layers.h"

static void check_header(const char *path, size_t size)
{
	struct gguf_header header = { 0 };
	struct error err = { 0 };

	if (!refused(gguf_header_read(&header, path, &err), &err))
		for (const struct tensor *tensor = header.tensors; tensor < header.tensors + header.count; tensor++)
			require(tensor->offset <= size && tensor->size <= size - tensor->offset);
	gguf_header_close(&header);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	layers_start();
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const char *path = input_as_file(data, size);

	check_header(path, size);
	layers_load(path, size % 2 ? LAYER_EXACT : LAYER_QUANTIZED_ACTIVATIONS);
	return 0;
}
