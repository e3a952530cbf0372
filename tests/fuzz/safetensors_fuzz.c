/* The input is a safetensors file. What is accepted must lie within it. */
#include "checkpoint/safetensors.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct safetensors *file;
	struct error err = { 0 };

	if (refused(safetensors_open(input_as_file(data, size), &file, &err), &err))
		return 0;
	for (const struct tensor *tensor = file->tensors; tensor < file->tensors + file->count; tensor++) {
		require(tensor->offset <= size && tensor->size <= size - tensor->offset);
		require(safetensors_find(file, tensor->name) == tensor);
	}
	safetensors_close(file);
	return 0;
}
