#include "checkpoint/container/layout.h"

#include <inttypes.h>
#include <stdlib.h>

static int by_position(const void *left, const void *right)
{
	const struct tensor *a = left, *b = right;

	if (a->offset != b->offset)
		return a->offset < b->offset ? -1 : 1;
	return (a->size > b->size) - (a->size < b->size);
}

static int by_name(const void *left, const void *right)
{
	const struct tensor *a = left, *b = right;

	return strcmp(a->name, b->name);
}

static int check_positions(const struct file *file, struct tensor *tensors, size_t count, struct error *err)
{
	qsort(tensors, count, sizeof *tensors, by_position);
	for (size_t i = 0; i < count; i++) {
		const struct tensor *tensor = &tensors[i];
		uint64_t end = tensor->offset + tensor->size;

		if (end > file->size)
			return error_set(err, -EBADMSG,
					 "%s is cut short, or its offsets are wrong: it has %" PRIu64
					 " bytes, but tensor %s ends at %" PRIu64,
					 file->path, file->size, tensor->name, end);
		if (i + 1 < count && end > tensor[1].offset)
			return error_set(err, -EBADMSG, "%s: tensors %s and %s overlap", file->path, tensor->name,
					 tensor[1].name);
	}
	return 0;
}

static int sort_by_name(const struct file *file, struct tensor *tensors, size_t count, struct error *err)
{
	qsort(tensors, count, sizeof *tensors, by_name);
	for (size_t i = 1; i < count; i++)
		if (by_name(&tensors[i - 1], &tensors[i]) == 0)
			return error_set(err, -EBADMSG, "%s: tensor %s is listed twice", file->path, tensors[i].name);
	return 0;
}

int layout_check(const struct file *file, struct tensor *tensors, size_t count, struct error *err)
{
	int r = check_positions(file, tensors, count, err);

	return r < 0 ? r : sort_by_name(file, tensors, count, err);
}

const struct tensor *layout_find(const struct tensor *tensors, size_t count, const char *name)
{
	const struct tensor key = { .name = (char *)name };

	return bsearch(&key, tensors, count, sizeof key, by_name);
}
