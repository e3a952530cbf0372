#include "checkpoint/safetensors.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "common/json_file.h"
#include "common/util.h"

#define PIECE_BYTES (256 << 10) /* stays in the cache between being made and being written */
#define HEADER_ALIGNMENT 8	/* lets other readers map the tensors */

static const char *type_of(const struct tensor_out *tensor)
{
	return tensor->type ? tensor->type : dtype_name(tensor->dtype);
}

static uint64_t tensor_bytes(const struct tensor_out *tensor)
{
	return shape_elements(&tensor->shape) * tensor_type_size(type_of(tensor));
}

static bool print_entry(FILE *out, const struct tensor_out *tensor, uint64_t offset)
{
	json_object *name = json_object_new_string(tensor->name);

	if (!name)
		return false;
	fprintf(out, ",%s:{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":%s}", json_show(name), type_of(tensor),
		shape_show(&tensor->shape).text, shape_show(&SHAPE(offset, offset + tensor_bytes(tensor))).text);
	json_object_put(name);
	return true;
}

struct header_text {
	char *text;
	size_t size;
	uint64_t data_size;
};

/* Printed entry by entry: as a tree of JSON objects, it would take ten times the memory. */
static int make_header(struct header_text *header, const struct tensor_out *tensors, size_t count, struct error *err)
{
	FILE *out = open_memstream(&header->text, &header->size);
	bool ok = true;

	if (!out)
		return error_no_memory(err);
	fputs("{\"__metadata__\":{\"format\":\"pt\"}", out);
	for (size_t i = 0; ok && i < count; i++) {
		ok = print_entry(out, &tensors[i], header->data_size);
		header->data_size += tensor_bytes(&tensors[i]);
	}
	fputc('}', out);
	fprintf(out, "%*s", (int)(-(size_t)ftell(out) % HEADER_ALIGNMENT), "");
	ok = ok && !ferror(out);
	if (fclose(out) != 0 || !ok)
		return error_no_memory(err);
	if (header->size > JSON_MAX_BYTES)
		return error_set(err, -EFBIG, "%zu tensors are too many for one safetensors file", count);
	return 0;
}

/* Filling the disk before failing would hurt every other program that uses it. */
static int check_space(FILE *out, const char *path, uint64_t size, struct error *err)
{
	struct statvfs disk;
	struct stat status;

	if (fstat(fileno(out), &status) < 0 || !S_ISREG(status.st_mode) || fstatvfs(fileno(out), &disk) < 0 ||
	    disk.f_blocks == 0)
		return 0;

	double available = (double)disk.f_bavail * (double)disk.f_frsize;
	if ((double)size > available)
		return error_set(err, -ENOSPC, "%s needs %.1f GB, but the disk has %.1f GB free", path,
				 (double)size / 1e9, available / 1e9);
	return 0;
}

static bool write_tensor(FILE *out, const struct tensor_out *tensor, tensor_fill *fill, void *piece)
{
	uint64_t total = shape_elements(&tensor->shape);
	size_t size = tensor_type_size(type_of(tensor));

	for (uint64_t first = 0, n; first < total; first += n) {
		n = MIN(total - first, PIECE_BYTES / size);
		fill(tensor, first, n, piece);
		if (fwrite(piece, size, n, out) != n)
			return false;
	}
	return true;
}

static int write_contents(FILE *out, const char *path, const struct header_text *header,
			  const struct tensor_out *tensors, size_t count, tensor_fill *fill, struct error *err)
{
	uint64_t size = header->size;
	int r = check_space(out, path, size + header->data_size, err);

	if (r < 0)
		return r;
	void *piece = malloc(PIECE_BYTES);
	if (!piece)
		return error_no_memory(err);

	bool ok = fwrite(&size, sizeof size, 1, out) == 1 && fwrite(header->text, size, 1, out) == 1;
	for (size_t i = 0; ok && i < count; i++)
		ok = write_tensor(out, &tensors[i], fill, piece);
	r = ok ? 0 : error_errno(err, "cannot write %s", path);
	free(piece);
	return r;
}

static int write_file(const char *path, const struct header_text *header, const struct tensor_out *tensors,
		      size_t count, tensor_fill *fill, struct error *err)
{
	FILE *out = fopen(path, "we");
	struct stat status;

	if (!out)
		return error_errno(err, "cannot write %s", path);
	int r = write_contents(out, path, header, tensors, count, fill, err);
	if (fclose(out) != 0 && r == 0)
		r = error_errno(err, "cannot write %s", path);
	/* The path may also be a device, or a link such as /dev/stdout. */
	if (r < 0 && lstat(path, &status) == 0 && S_ISREG(status.st_mode))
		unlink(path);
	return r;
}

int safetensors_write_streamed(const char *path, const struct tensor_out *tensors, size_t count, tensor_fill *fill,
			       struct error *err)
{
	struct header_text header = { 0 };
	int r = make_header(&header, tensors, count, err);

	if (r == 0)
		r = write_file(path, &header, tensors, count, fill, err);
	free(header.text);
	return r;
}

static void copy_from_memory(const struct tensor_out *tensor, uint64_t first, size_t n, void *out)
{
	size_t size = tensor_type_size(type_of(tensor));

	memcpy(out, (const char *)tensor->data + first * size, n * size);
}

int safetensors_write(const char *path, const struct tensor_out *tensors, size_t count, struct error *err)
{
	return safetensors_write_streamed(path, tensors, count, copy_from_memory, err);
}
