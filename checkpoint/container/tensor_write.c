#include "checkpoint/container/tensor_write.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "checkpoint/container/gguf_types.h"
#include "common/util.h"

#define PIECE_BYTES (256 << 10) /* stays in the cache between being made and being written */

struct contents {
	const struct file_format *format;
	const struct tensor_out *tensors;
	size_t count;
	tensor_fill *fill;
	char *header;
	size_t header_size;
};

const char *tensor_out_type(const struct tensor_out *tensor)
{
	return tensor->type ? tensor->type : dtype_name(tensor->dtype);
}

static size_t element_size(const struct tensor_out *tensor)
{
	return tensor->blocks ? tensor->blocks->block_bytes : tensor_type_size(tensor_out_type(tensor));
}

static uint64_t count_elements(const struct tensor_out *tensor)
{
	return shape_elements(&tensor->shape) / (tensor->blocks ? tensor->blocks->block_weights : 1);
}

uint64_t tensor_out_bytes(const struct tensor_out *tensor)
{
	return count_elements(tensor) * element_size(tensor);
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

static bool pad(FILE *out, uint64_t size, uint32_t alignment)
{
	for (; size % alignment; size++)
		if (fputc(0, out) == EOF)
			return false;
	return true;
}

static bool write_tensor(FILE *out, const struct tensor_out *tensor, const struct contents *contents, void *piece)
{
	const uint64_t total = count_elements(tensor);
	const size_t size = element_size(tensor);

	for (uint64_t first = 0, n; first < total; first += n) {
		n = MIN(total - first, PIECE_BYTES / size / 1024 * 1024);
		contents->fill(tensor, first, n, piece);
		if (fwrite(piece, size, n, out) != n)
			return false;
	}
	return pad(out, total * size, contents->format->alignment);
}

static int write_contents(FILE *out, const char *path, const struct contents *contents, struct error *err)
{
	uint64_t size = contents->header_size;

	for (size_t i = 0; i < contents->count; i++)
		size += tensor_out_bytes(&contents->tensors[i]);
	int r = check_space(out, path, size, err);
	if (r < 0)
		return r;
	void *piece = malloc(PIECE_BYTES);
	if (!piece)
		return error_no_memory(err);

	bool ok = fwrite(contents->header, contents->header_size, 1, out) == 1 &&
		  pad(out, contents->header_size, contents->format->alignment);
	for (size_t i = 0; ok && i < contents->count; i++)
		ok = write_tensor(out, &contents->tensors[i], contents, piece);
	r = ok ? 0 : error_errno(err, "cannot write %s", path);
	free(piece);
	return r;
}

static int write_file(const char *path, const struct contents *contents, struct error *err)
{
	FILE *out = fopen(path, "we");
	struct stat status;

	if (!out)
		return error_errno(err, "cannot write %s", path);
	int r = write_contents(out, path, contents, err);
	if (fclose(out) != 0 && r == 0)
		r = error_errno(err, "cannot write %s", path);
	/* The path may also be a device, or a link such as /dev/stdout. */
	if (r < 0 && lstat(path, &status) == 0 && S_ISREG(status.st_mode))
		unlink(path);
	return r;
}

static int make_header(struct contents *contents, struct error *err)
{
	FILE *out = open_memstream(&contents->header, &contents->header_size);

	if (!out)
		return error_no_memory(err);

	int r = contents->format->print_header(out, contents->tensors, contents->count, contents->format->context, err);
	const bool failed = ferror(out);
	return fclose(out) != 0 || failed ? error_no_memory(err) : r;
}

int tensor_file_write(const char *path, const struct file_format *format, const struct tensor_out *tensors,
		      size_t count, tensor_fill *fill, struct error *err)
{
	struct contents contents = { format, tensors, count, fill };

	int r = make_header(&contents, err);
	if (r == 0)
		r = write_file(path, &contents, err);
	free(contents.header);
	return r;
}
