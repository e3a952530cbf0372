#include "checkpoint/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "checkpoint/container/layout.h"
#include "common/json_file.h"
#include "common/json_reader.h"
#include "common/util.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "lengths and tensors are used as they are stored");

bool shape_equal(const struct tensor_shape *a, const struct tensor_shape *b)
{
	return a->rank == b->rank && memcmp(a->dims, b->dims, a->rank * sizeof *a->dims) == 0;
}

/* Saturates, so that no shape can wrap around to the size of a real tensor. */
static uint64_t times(uint64_t a, uint64_t b)
{
	uint64_t product;

	return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

uint64_t shape_elements(const struct tensor_shape *shape)
{
	uint64_t n = 1;

	for (uint32_t i = 0; i < shape->rank; i++)
		n = times(n, shape->dims[i]);
	return n;
}

struct shape_text shape_show(const struct tensor_shape *shape)
{
	struct shape_text shown = { "[" };
	size_t n = 1;

	for (uint32_t i = 0; i < shape->rank; i++)
		n += snprintf(shown.text + n, sizeof shown.text - n, "%s%" PRIu64, i ? ", " : "", shape->dims[i]);
	shown.text[n] = ']';
	return shown;
}

size_t tensor_type_size(const char *type)
{
	if (strcmp(type, "U8") == 0 || strcmp(type, "I8") == 0 || strcmp(type, "F8_E8M0") == 0)
		return 1;
	return dtype_size(dtype_from_name(type));
}

/* Returns how many there are, or -1 unless `list` holds at most `max` natural numbers. */
static int parse_naturals(json_object *list, uint64_t *out, size_t max)
{
	if (!json_object_is_type(list, json_type_array) || json_object_array_length(list) > max)
		return -1;

	int n = (int)json_object_array_length(list);
	for (int i = 0; i < n; i++) {
		json_object *item = json_object_array_get_idx(list, i);

		if (!json_is_integer_in(item, 0, INT64_MAX))
			return -1;
		out[i] = json_object_get_int64(item);
	}
	return n;
}

/* Leaves the offset relative to the end of the header. */
static int parse_tensor(struct tensor *tensor, json_object *entry, struct error *err)
{
	json_object *type = json_object_object_get(entry, "dtype");
	uint64_t range[2];

	if (!json_object_is_type(type, json_type_string))
		return error_set(err, -EBADMSG, "it has no dtype");
	snprintf(tensor->type, sizeof tensor->type, "%s", json_object_get_string(type));
	tensor->dtype = dtype_from_name(tensor->type);

	int rank = parse_naturals(json_object_object_get(entry, "shape"), tensor->shape.dims, TENSOR_MAX_RANK);
	if (rank < 0)
		return error_set(err, -EBADMSG, "its shape is not a list of up to %d sizes", TENSOR_MAX_RANK);
	tensor->shape.rank = rank;

	if (parse_naturals(json_object_object_get(entry, "data_offsets"), range, 2) != 2 || range[0] > range[1])
		return error_set(err, -EBADMSG, "its data_offsets are not a range of bytes");
	tensor->offset = range[0];
	tensor->size = range[1] - range[0];

	size_t size = tensor_type_size(tensor->type);
	if (size && times(shape_elements(&tensor->shape), size) != tensor->size)
		return error_set(err, -EBADMSG, "its data_offsets span %" PRIu64 " bytes, which is not %s %s",
				 tensor->size, tensor->type, shape_show(&tensor->shape).text);
	return 0;
}

struct header_reader {
	struct safetensors *file;
	size_t capacity; /* of file->tensors */
	uint64_t end;
};

static int grow(struct header_reader *header, struct error *err)
{
	size_t capacity = MAX(2 * header->capacity, 1);
	struct tensor *tensors = reallocarray(header->file->tensors, capacity, sizeof *tensors);

	if (!tensors)
		return error_no_memory(err);
	header->file->tensors = tensors;
	header->capacity = capacity;
	return 0;
}

static int add_tensor(void *context, const char *name, json_object *entry, struct error *err)
{
	struct header_reader *header = context;
	struct safetensors *file = header->file;

	if (strcmp(name, "__metadata__") == 0)
		return 0;
	int r = file->count < header->capacity ? 0 : grow(header, err);
	if (r < 0)
		return r;

	struct tensor *tensor = &file->tensors[file->count++];
	*tensor = (struct tensor){ .name = strdup(name), .file = &file->file };
	r = tensor->name ? parse_tensor(tensor, entry, err) : error_no_memory(err);
	if (r < 0)
		error_prefix(err, "%s: tensor %s", file->file.path, name);
	tensor->offset += header->end;
	return r;
}

static int read_header_size(const struct file *file, uint64_t *ret, struct error *err)
{
	if (file->size < sizeof *ret)
		return error_set(err, -EBADMSG, "%s is cut short: it has only %" PRIu64 " bytes", file->path,
				 file->size);

	int r = file_read(file, 0, sizeof *ret, ret, err);
	if (r < 0)
		return r;
	if (*ret == 0)
		return error_set(err, -EBADMSG, "%s starts with zeros; the download may be unfinished", file->path);
	if (*ret > JSON_MAX_BYTES)
		return error_set(err, -EBADMSG,
				 "%s is not a safetensors file: it claims a header of %" PRIu64
				 " bytes, and the limit is %d",
				 file->path, *ret, JSON_MAX_BYTES);
	if (*ret > file->size - sizeof *ret)
		return error_set(err, -EBADMSG,
				 "%s is cut short: it has %" PRIu64 " bytes, but its header alone needs %" PRIu64,
				 file->path, file->size, *ret);
	return 0;
}

static int read_header(struct safetensors *file, struct error *err)
{
	uint64_t size;
	int r = read_header_size(&file->file, &size, err);

	if (r < 0)
		return r;
	struct header_reader header = { .file = file, .end = sizeof size + size };
	r = grow(&header, err); /* qsort() needs an array even if it is empty */
	if (r == 0)
		r = json_file_visit(&file->file, sizeof size, size, add_tensor, &header, err);
	return r < 0 ? r : layout_check(&file->file, file->tensors, file->count, err);
}

static int open_either(const char *path, const struct file_upload *upload, struct safetensors **ret, struct error *err)
{
	struct safetensors *file = calloc(1, sizeof *file);

	if (!file)
		return error_no_memory(err);
	int r = upload ? file_open_upload(&file->file, path, *upload, err) : file_open(&file->file, path, err);
	if (r == 0)
		r = read_header(file, err);
	if (r < 0) {
		safetensors_close(file);
		return r;
	}
	*ret = file;
	return 0;
}

int safetensors_open(const char *path, struct safetensors **ret, struct error *err)
{
	return open_either(path, NULL, ret, err);
}

int safetensors_open_upload(const char *name, struct file_upload upload, struct safetensors **ret, struct error *err)
{
	return open_either(name, &upload, ret, err);
}

void safetensors_close(struct safetensors *file)
{
	if (!file)
		return;
	for (size_t i = 0; i < file->count; i++)
		free(file->tensors[i].name);
	free(file->tensors);
	file_close(&file->file);
	free(file);
}

const struct tensor *safetensors_find(const struct safetensors *file, const char *name)
{
	return layout_find(file->tensors, file->count, name);
}

int tensor_load(const struct tensor *tensor, void **ret, struct error *err)
{
	void *data = malloc(MAX(tensor->size, 1));

	if (!data)
		return error_no_memory(err);
	int r = file_read(tensor->file, tensor->offset, tensor->size, data, err);
	if (r < 0) {
		free(data);
		return r;
	}
	*ret = data;
	return 0;
}
