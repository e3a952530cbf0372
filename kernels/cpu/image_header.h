/* An image starts with a header for other processes. That is a copy of the struct that describes the image, less the
 * struct memory with which that must begin. */
#pragma once

#include <stdlib.h>

#include "kernels/arena.h"
#include "kernels/image.h"

static inline void image_place_header(struct arena *arena, size_t size)
{
	arena_reserve(arena, 1, size, 1);
}

static inline void image_write_header(const struct memory *image, const void *described, size_t size)
{
	memcpy((char *)image->host + sizeof *image, (const char *)described + sizeof *image, size - sizeof *image);
}

/* Returns the struct, which the caller frees, or NULL if memory is short. */
static inline void *image_read_header(const struct memory *image, size_t size)
{
	void *described = malloc(size);

	return described ? memcpy(memcpy(described, image->host, size), image, sizeof *image) : NULL;
}
