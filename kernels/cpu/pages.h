/* Large zeroed allocations, on huge pages where the system grants them: streaming weights through 4 KiB pages costs a
 * TLB miss every 64 cache lines. Memory becomes resident only when it is touched. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "common/error.h"
#include "common/util.h"

#define CACHE_LINE 64
#define HUGE_PAGE_SIZE ((size_t)2 << 20)

struct pages {
	void *data;
	size_t size;
};

/* `what` names the purpose in an error. Refuses more than the machine's memory, whatever the kernel would promise. */
int pages_map(struct pages *pages, uint64_t size, const char *what, struct error *err);

/* Accepts a zeroed struct. */
void pages_unmap(struct pages *pages);

/* For untouched memory. Where the node is full or the system refuses, that costs only speed. */
void pages_prefer_node(void *data, size_t size, unsigned node);

/* Whether this process was told where to put its memory, as by numactl. */
bool pages_have_policy(void);

/* Cuts arrays from one allocation. With a NULL base it only measures, so that one function can do both. */
struct arena {
	char *base;
	uint64_t used; /* sticks at UINT64_MAX on overflow */
};

static inline void *arena_take(struct arena *arena, uint64_t count, uint64_t item_size)
{
	uint64_t start = ROUND_UP(arena->used, CACHE_LINE), size;

	if (start < arena->used || __builtin_mul_overflow(count, item_size, &size) ||
	    __builtin_add_overflow(start, size, &arena->used))
		arena->used = UINT64_MAX;
	return arena->base ? arena->base + start : NULL;
}

/* Takes nothing for NULL. The copy is padded to whole cache lines. */
static inline void *arena_copy(struct arena *arena, const void *items, uint64_t count, uint64_t item_size)
{
	void *copy = items ? arena_take(arena, DIV_ROUND_UP(count * item_size, CACHE_LINE), CACHE_LINE) : NULL;

	return copy ? memcpy(copy, items, count * item_size) : NULL;
}
