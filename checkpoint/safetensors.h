/* Reads or writes one safetensors file: an 8-byte length, that many bytes of JSON that describe the tensors, then their
 * bytes. */
#pragma once

#include "common/dtype.h"
#include "common/file.h"

#define TENSOR_MAX_RANK 8

struct tensor_shape {
	uint32_t rank;
	uint64_t dims[TENSOR_MAX_RANK];
};

/* SHAPE(rows, cols) */
#define SHAPE(...) ((struct tensor_shape){ sizeof((uint64_t[]){ __VA_ARGS__ }) / sizeof(uint64_t), { __VA_ARGS__ } })

bool shape_equal(const struct tensor_shape *a, const struct tensor_shape *b);
uint64_t shape_elements(const struct tensor_shape *shape);

/* For messages: shape_show(&shape).text is "[2, 3]" until the end of the statement. */
struct shape_text {
	char text[TENSOR_MAX_RANK * sizeof "18446744073709551615, "];
};
struct shape_text shape_show(const struct tensor_shape *shape);

/* Returns the size of an element in bytes, or 0 for a type that no served tensor has. */
size_t tensor_type_size(const char *type);

struct tensor {
	char *name;
	char type[16];	  /* the type, as the file spells it */
	enum dtype dtype; /* DTYPE_NONE if enum dtype has no such type, as for U8 */
	struct tensor_shape shape;
	const struct file *file;
	uint64_t offset, size; /* in bytes, within the file; the size fits the shape if the type has a size */
	const struct gguf_type *gguf_type; /* NULL unless the file is a GGUF */
};

struct safetensors {
	struct file file;
	struct tensor *tensors; /* sorted by name */
	size_t count;
};

/* These read and check the header only. */
int safetensors_open(const char *path, struct safetensors **ret, struct error *err);
int safetensors_open_upload(const char *name, struct file_upload upload, struct safetensors **ret, struct error *err);
void safetensors_close(struct safetensors *file);

/* Returns NULL if there is no such tensor. The result is valid until the file is closed. */
const struct tensor *safetensors_find(const struct safetensors *file, const char *name);

/* Reads all of a tensor as it is stored. Release *ret with free(). */
int tensor_load(const struct tensor *tensor, void **ret, struct error *err);

struct tensor_out {
	const char *name;
	enum dtype dtype;
	struct tensor_shape shape;	/* SHAPE(rows, cols) */
	const void *data;		/* the dense elements; with a tensor_fill, whatever that function needs */
	const char *type;		/* names a type that enum dtype lacks, such as U8; else NULL */
	const struct gguf_type *blocks; /* a quantized type of GGUF, whose blocks then count as the elements; or NULL */
};

/* A failure leaves no partial file behind. */
int safetensors_write(const char *path, const struct tensor_out *tensors, size_t count, struct error *err);

/* Stores elements [first, first + n) of a tensor at `out`. `first` is a multiple of 1024. */
typedef void tensor_fill(const struct tensor_out *tensor, uint64_t first, size_t n, void *out);

/* Asks `fill` for one piece after another, so that the tensors need not fit in memory. */
int safetensors_write_streamed(const char *path, const struct tensor_out *tensors, size_t count, tensor_fill *fill,
			       struct error *err);
