#include "common/buffers.h"

#include <stdlib.h>

#include "common/util.h"

#define ALIGNMENT 64

void *buffers_take(struct buffers *buffers, size_t size)
{
	if (buffers->taken == BUFFERS_MAX)
		return NULL;

	const size_t i = buffers->taken++, needed = ROUND_UP(size + BUFFER_SLACK, ALIGNMENT);

	if (buffers->list[i].size < needed) {
		free(buffers->list[i].data);
		buffers->list[i].data = aligned_alloc(ALIGNMENT, needed);
		buffers->list[i].size = buffers->list[i].data ? needed : 0;
	}
	return buffers->list[i].data;
}

void buffers_free(struct buffers *buffers)
{
	for (size_t i = 0; i < BUFFERS_MAX; i++)
		free(buffers->list[i].data);
	*buffers = (struct buffers){ 0 };
}
