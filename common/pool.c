#include "common/pool.h"

#include <stdint.h>
#include <stdlib.h>

struct pool_piece {
	struct pool_piece *previous;
	max_align_t data[];
};

void *pool_alloc(struct pool *pool, size_t count, size_t size)
{
	const bool fits = size == 0 || count <= (SIZE_MAX - sizeof(struct pool_piece)) / size;
	struct pool_piece *piece = fits ? calloc(1, sizeof *piece + count * size) : NULL;

	pool->failed |= !piece;
	if (!piece)
		return NULL;
	piece->previous = pool->last;
	pool->last = piece;
	return piece->data;
}

void pool_free(struct pool *pool)
{
	while (pool->last) {
		struct pool_piece *piece = pool->last;

		pool->last = piece->previous;
		free(piece);
	}
}
