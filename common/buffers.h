/* Working memory for a step that is repeated many times. The step takes its buffers in the same order each time, so
 * they are allocated once and stay in the cache. A zeroed struct is ready for use. */
#pragma once

#include <stddef.h>

#define BUFFERS_MAX 16

/* So many bytes past a buffer's end may be read, which lets a loop load whole vectors. */
#define BUFFER_SLACK 64

struct buffers {
	struct {
		void *data;
		size_t size;
	} list[BUFFERS_MAX];
	size_t taken;
};

/* Returns the next buffer, which starts on a cache line and has undefined contents, or NULL if memory runs out. */
void *buffers_take(struct buffers *buffers, size_t size);

/* Gives back all but the first `kept` of the buffers that were taken, and keeps the memory. */
static inline void buffers_rewind(struct buffers *buffers, size_t kept)
{
	buffers->taken = kept;
}

void buffers_free(struct buffers *buffers);
