#include "checkpoint/safetensors.h"

#include "checkpoint/container/tensor_write.h"
#include "common/json_file.h"

#define HEADER_ALIGNMENT 8 /* lets other readers map the tensors */

static bool print_entry(FILE *out, const struct tensor_out *tensor, uint64_t offset)
{
	json_object *name = json_object_new_string(tensor->name);

	if (!name)
		return false;
	fprintf(out, ",%s:{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":%s}", json_show(name),
		tensor_out_type(tensor), shape_show(&tensor->shape).text,
		shape_show(&SHAPE(offset, offset + tensor_out_bytes(tensor))).text);
	json_object_put(name);
	return true;
}

/* It is printed entry by entry: as a tree of JSON objects, it would take ten times the memory. */
static int print_header(FILE *out, const struct tensor_out *tensors, size_t count, const void *context,
			struct error *err)
{
	uint64_t size = 0, offset = 0;

	fwrite(&size, sizeof size, 1, out);
	fputs("{\"__metadata__\":{\"format\":\"pt\"}", out);
	for (size_t i = 0; i < count; offset += tensor_out_bytes(&tensors[i++]))
		if (!print_entry(out, &tensors[i], offset))
			return error_no_memory(err);
	fputc('}', out);
	fprintf(out, "%*s", (int)(-(size_t)ftell(out) % HEADER_ALIGNMENT), "");

	const long end = ftell(out);
	size = end - sizeof size;
	if (size > JSON_MAX_BYTES)
		return error_set(err, -EFBIG, "%zu tensors are too many for one safetensors file", count);
	fseek(out, 0, SEEK_SET);
	fwrite(&size, sizeof size, 1, out);
	fseek(out, end, SEEK_SET);
	return 0;
}

int safetensors_write_streamed(const char *path, const struct tensor_out *tensors, size_t count, tensor_fill *fill,
			       struct error *err)
{
	return tensor_file_write(path, &(struct file_format){ print_header, 1 }, tensors, count, fill, err);
}

static void copy_from_memory(const struct tensor_out *tensor, uint64_t first, size_t n, void *out)
{
	size_t size = tensor_type_size(tensor_out_type(tensor));

	memcpy(out, (const char *)tensor->data + first * size, n * size);
}

int safetensors_write(const char *path, const struct tensor_out *tensors, size_t count, struct error *err)
{
	return safetensors_write_streamed(path, tensors, count, copy_from_memory, err);
}
