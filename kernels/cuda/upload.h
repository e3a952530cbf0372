/* Fills an image on the GPU. The caller's function runs twice: first only to learn the size, and then for real.
 * The first error is kept and makes the rest do nothing, so that function need not check each step. */
#pragma once

#include "kernels/cuda/gpu.h"

/* Matrices travel in pieces of about this size: large enough for the bus, and nothing beside a model. */
#define UPLOAD_PIECE_BYTES (UINT64_C(4) << 20)

struct uploader;
typedef void upload_filler(struct uploader *up, void *context);

/* The first run alone. */
int upload_measure(upload_filler *fill, void *context, uint64_t *ret_bytes, struct error *err);

/* The second run alone. */
int upload_all(const struct gpu *gpu, upload_filler *fill, void *context, const struct memory *image,
	       struct error *err);

/* Whether this is the second run, and nothing has failed. */
bool upload_is_live(const struct uploader *up);

/* Sets room aside. */
image_offset upload_reserve(struct uploader *up, uint64_t bytes);

/* Copies into room that was set aside. */
void upload_copy(struct uploader *up, image_offset to, const void *items, uint64_t bytes);

/* Does both, or returns 0 for NULL. */
image_offset upload_array(struct uploader *up, const void *items, uint64_t bytes);

/* Zeroed host memory, to be freed. Returns NULL if there is none, which fails the upload. */
void *upload_calloc(struct uploader *up, size_t count, size_t size);

/* A piece is read, then arranged in staging memory, and sent from there while the next is being read. */
struct source_rows {
	const void *values;
	const struct weight_group *groups; /* Only a quantized matrix has these. */
};

/* Returns upload_is_live(). The rows are valid until the next call. */
bool upload_read(struct uploader *up, const struct matrices *stack, uint32_t index, uint32_t first_row, uint32_t n_rows,
		 struct source_rows *ret);

/* Waits until the last piece has left, and returns zeroed staging memory; or NULL unless upload_is_live(). */
uint8_t *upload_begin(struct uploader *up, uint64_t bytes);
void upload_send(struct uploader *up, image_offset to, const uint8_t *staged, uint64_t bytes);

/* Sends matrix `index` of floats as [rows][pitch] of `dtype`, padded with zeros to that many rows and that pitch. */
void upload_plain(struct uploader *up, image_offset to, const struct matrices *stack, uint32_t index, enum dtype dtype,
		  uint32_t rows, uint32_t pitch);
