#include "checkpoint/container/gguf_write.h"

#include "checkpoint/container/gguf_header.h"
#include "checkpoint/container/gguf_types.h"
#include "checkpoint/container/tensor_write.h"
#include "common/util.h"

#define PUT(out, type, value) fwrite(&(type){ value }, sizeof(type), 1, out)

static void put_string(FILE *out, const char *text)
{
	PUT(out, uint64_t, strlen(text));
	fputs(text, out);
}

static void put_value(FILE *out, json_object *value)
{
	switch (json_object_get_type(value)) {
	case json_type_boolean:
		PUT(out, uint32_t, GGUF_BOOL);
		PUT(out, uint8_t, json_object_get_boolean(value));
		break;
	case json_type_int:
		PUT(out, uint32_t, GGUF_U32);
		PUT(out, uint32_t, json_object_get_uint64(value));
		break;
	case json_type_double:
		PUT(out, uint32_t, GGUF_F32);
		PUT(out, float, (float)json_object_get_double(value));
		break;
	default:
		PUT(out, uint32_t, GGUF_STRING);
		put_string(out, json_object_get_string(value));
	}
}

static void put_tensor(FILE *out, const struct tensor_out *tensor, uint64_t offset)
{
	put_string(out, tensor->name);
	PUT(out, uint32_t, tensor->shape.rank);
	for (uint32_t i = tensor->shape.rank; i-- > 0;)
		PUT(out, uint64_t, tensor->shape.dims[i]);
	PUT(out, uint32_t, gguf_type_number(gguf_type_by_name(tensor_out_type(tensor))));
	PUT(out, uint64_t, offset);
}

static int print_header(FILE *out, const struct tensor_out *tensors, size_t count, const void *context,
			struct error *err)
{
	const json_object *keys = context;
	uint64_t offset = 0;

	fputs(GGUF_MAGIC, out);
	PUT(out, uint32_t, GGUF_VERSION);
	PUT(out, uint64_t, count);
	PUT(out, uint64_t, json_object_object_length(keys));
	json_object_object_foreach (keys, key, value) {
		put_string(out, key);
		put_value(out, value);
	}
	for (const struct tensor_out *tensor = tensors; tensor < tensors + count; tensor++) {
		put_tensor(out, tensor, offset);
		offset += ROUND_UP(tensor_out_bytes(tensor), GGUF_DEFAULT_ALIGNMENT);
	}
	return 0;
}

int gguf_write(const char *path, json_object *keys, const struct tensor_out *tensors, size_t count, tensor_fill *fill,
	       struct error *err)
{
	return tensor_file_write(path, &(struct file_format){ print_header, GGUF_DEFAULT_ALIGNMENT, keys }, tensors,
				 count, fill, err);
}
