#include "kernels/cuda/upload.h"

#include <stdlib.h>

#include "kernels/arena.h"

#define ALIGNMENT 128	/* a cache line */
#define CONVERT_RUN 256 /* values */

struct uploader {
	const struct gpu *gpu;
	CUdeviceptr address; /* This is 0 during the first run, in which the arena only measures. */
	struct arena arena;  /* It starts with one byte used, since offset 0 stands for no array. */
	int result;
	struct error *err;

	void *rows;
	uint64_t rows_size;
	struct memory staging;
};

bool upload_is_live(const struct uploader *up)
{
	return up->address && up->result == 0;
}

image_offset upload_reserve(struct uploader *up, uint64_t bytes)
{
	const uint64_t offset = arena_reserve(&up->arena, 1, bytes, ALIGNMENT);

	if (upload_is_live(up))
		up->result = arena_check(&up->arena, "the weights", up->err);
	return offset;
}

void *upload_calloc(struct uploader *up, size_t count, size_t size)
{
	void *memory = calloc(count, size);

	if (!memory && up->result == 0)
		up->result = error_no_memory(up->err);
	return memory;
}

bool upload_read(struct uploader *up, const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
		 struct source_rows *ret)
{
	const struct quantization *q = matrix_quantization(stack, index);
	const bool coded = q->coding != CODING_FLOAT;
	const uint64_t n_groups = coded ? (uint64_t)n_rows * DIV_ROUND_UP(stack->cols, q->group) : 0;
	const uint64_t value_bytes = (uint64_t)n_rows * stack->cols * (coded ? 1 : dtype_size(stack->dtype));
	const uint64_t size = n_groups * sizeof(struct weight_group) + value_bytes;

	if (upload_is_live(up) && size > up->rows_size) {
		free(up->rows);
		up->rows = upload_calloc(up, 1, up->rows_size = size);
	}
	if (!upload_is_live(up))
		return false;

	struct weight_group *groups = up->rows;
	void *values = groups + n_groups;

	*ret = (struct source_rows){ values, groups };
	up->result = stack->read(stack, index, first_row, n_rows, values, up->err);
	if (up->result == 0 && coded)
		up->result = stack->read_groups(stack, index, first_row, n_rows, groups, up->err);
	return up->result == 0;
}

uint8_t *upload_begin(struct uploader *up, uint64_t bytes)
{
	if (!upload_is_live(up))
		return NULL;
	up->result = gpu_drain(up->gpu, 0, up->err);
	if (up->result == 0 && bytes > up->staging.size) {
		gpu_free(&up->staging);
		up->staging = (struct memory){ 0 };
		up->result = gpu_alloc_pinned(bytes, &up->staging, up->err);
	}
	return up->result == 0 && up->staging.host ? memset(up->staging.host, 0, bytes) : NULL;
}

void upload_send(struct uploader *up, image_offset to, const uint8_t *staged, uint64_t bytes)
{
	if (upload_is_live(up) && bytes)
		up->result =
			CUDA_CALL(up->err, MemcpyHtoDAsync, up->address + to, staged, bytes, up->gpu->streams.main);
}

void upload_copy(struct uploader *up, image_offset to, const void *items, uint64_t bytes)
{
	uint8_t *staged = upload_begin(up, bytes);

	if (staged)
		upload_send(up, to, memcpy(staged, items, bytes), bytes);
}

image_offset upload_array(struct uploader *up, const void *items, uint64_t bytes)
{
	const image_offset to = items ? upload_reserve(up, bytes) : 0;

	if (items)
		upload_copy(up, to, items, bytes);
	return to;
}

static void convert(uint8_t *out, enum dtype to, const uint8_t *in, enum dtype from, size_t n)
{
	float wide[CONVERT_RUN];

	for (size_t first = 0; first < n; first += CONVERT_RUN) {
		dtype_to_f32(wide, in + first * dtype_size(from), from, MIN(n - first, CONVERT_RUN));
		dtype_from_f32(out + first * dtype_size(to), to, wide, MIN(n - first, CONVERT_RUN));
	}
}

void upload_plain(struct uploader *up, image_offset to, const struct matrices *stack, uint32_t index, enum dtype dtype,
		  uint32_t rows, uint32_t pitch)
{
	const uint64_t row_bytes = pitch * dtype_size(dtype), source_bytes = stack->cols * dtype_size(stack->dtype);
	const uint32_t step = DIV_ROUND_UP(UPLOAD_PIECE_BYTES, row_bytes);

	for (uint32_t first = 0; first < rows && upload_is_live(up); first += step) {
		const uint32_t n = MIN(step, rows - first), stored = MIN(n, stack->rows - MIN(first, stack->rows));
		struct source_rows source = { 0 };

		if (stored && !upload_read(up, stack, index, first, stored, &source))
			return;

		uint8_t *staged = upload_begin(up, n * row_bytes);
		for (uint32_t i = 0; staged && i < stored; i++)
			convert(staged + i * row_bytes, dtype, (const uint8_t *)source.values + i * source_bytes,
				stack->dtype, stack->cols);
		upload_send(up, to + first * row_bytes, staged, n * row_bytes);
	}
}

int upload_measure(upload_filler *fill, void *context, uint64_t *ret_bytes, struct error *err)
{
	struct uploader up = { .arena.used = 1, .err = err };

	fill(&up, context);
	*ret_bytes = up.arena.used;
	return up.result;
}

int upload_all(const struct gpu *gpu, upload_filler *fill, void *context, const struct memory *image, struct error *err)
{
	struct uploader up = { gpu, image->address, { .size = image->size, .used = 1 }, .err = err };

	fill(&up, context);

	int r = gpu_drain(gpu, up.result, err);
	free(up.rows);
	gpu_free(&up.staging);
	return r;
}
