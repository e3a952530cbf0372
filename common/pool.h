/* Memory that is released all at once: everything that a description points to. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct pool {
	struct pool_piece *last;
	bool failed; /* An allocation has failed, so one check can follow many of them. */
};

/* Returns zeroed memory, or NULL, as calloc() does. */
void *pool_alloc(struct pool *pool, size_t count, size_t size);
void pool_free(struct pool *pool);
