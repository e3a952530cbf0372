/* An image is the packed weights of one layer or adapter. Neither it nor the struct that describes it holds a pointer
 * into it, so it works at any address and in any process of the same build. They hold offsets instead. */
#pragma once

#include "kernels/device.h"

/* No array starts at offset 0, which stands for none. */
typedef uint64_t image_offset;

static inline void *image_at(const struct memory *image, image_offset offset)
{
	return offset ? (void *)(uintptr_t)(image->address + offset) : NULL;
}
