/* Writes a file that is a header and then the bytes of its tensors, in either format. */
#pragma once

#include <stdio.h>

#include "checkpoint/safetensors.h"

struct file_format {
	/* `out` is a stream in memory, whose errors the caller checks. */
	int (*print_header)(FILE *out, const struct tensor_out *tensors, size_t count, const void *context,
			    struct error *err);
	uint32_t alignment; /* Zeros pad the header and each tensor to a multiple of this. */
	const void *context;
};

const char *tensor_out_type(const struct tensor_out *tensor);
uint64_t tensor_out_bytes(const struct tensor_out *tensor);

/* A failure leaves no partial file behind. */
int tensor_file_write(const char *path, const struct file_format *format, const struct tensor_out *tensors,
		      size_t count, tensor_fill *fill, struct error *err);
