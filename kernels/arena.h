/* An arena cuts arrays from one allocation. A zeroed arena has no memory and only measures. So the function that places
 * the arrays also sizes the allocation, and the two cannot disagree about the layout:
 *
 *     struct arena measure = { 0 };
 *     place_arrays(&measure);
 *     struct arena arena = { allocate(measure.used), measure.used };
 *     place_arrays(&arena);
 *     r = arena_check(&arena, "the arrays", err);
 *
 * Such a function must not branch on the pointers that it gets, since they are all NULL while it measures. */
#pragma once

#include <inttypes.h>

#include "common/error.h"
#include "common/util.h"

#define CACHE_LINE 64

#ifdef __has_feature
#define ARENA_HAS_FEATURE(name) __has_feature(name)
#else
#define ARENA_HAS_FEATURE(name) 0
#endif

/* AddressSanitizer sees an arena as one object, so each array is followed by poisoned bytes for it to watch. */
#if defined(__SANITIZE_ADDRESS__) || ARENA_HAS_FEATURE(address_sanitizer)
#include <sanitizer/asan_interface.h>
#define ARENA_RED_ZONE_BYTES 256
#define arena_poison __asan_poison_memory_region
/* Unpoisoning what is clean would make its shadow memory resident, which is an eighth of the size of the weights. */
#define arena_unpoison(data, size)                                                                                     \
	(__asan_region_is_poisoned(data, size) ? __asan_unpoison_memory_region(data, size) : (void)0)
#else
#define ARENA_RED_ZONE_BYTES 0
#define arena_poison(data, size) ((void)(data), (void)(size))
#define arena_unpoison(data, size) ((void)(data), (void)(size))
#endif

struct arena {
	char *base;
	uint64_t size;
	uint64_t used; /* Bytes taken so far. The count goes on past `size`, and saturates at UINT64_MAX. */
};

/* Sets room aside and returns its offset, for memory that the host cannot address. */
static inline uint64_t arena_reserve(struct arena *arena, uint64_t count, uint64_t item_size, uint64_t alignment)
{
	const uint64_t start = ROUND_UP(arena->used, alignment);
	uint64_t size;

	if (start < arena->used || __builtin_mul_overflow(count, item_size, &size) ||
	    __builtin_add_overflow(start, size, &arena->used))
		arena->used = UINT64_MAX;
	return start;
}

/* Returns an array that starts on a cache line, or NULL if the arena only measures or has run out. */
static inline void *arena_take(struct arena *arena, uint64_t count, uint64_t item_size)
{
	const uint64_t start = arena_reserve(arena, count, item_size, CACHE_LINE), end = arena->used;

	if (ARENA_RED_ZONE_BYTES)
		arena_reserve(arena, 1, ARENA_RED_ZONE_BYTES, CACHE_LINE);
	if (!arena->base || arena->used > arena->size)
		return NULL;
	arena_unpoison(arena->base + start, end - start);
	arena_poison(arena->base + end, arena->used - end);
	return arena->base + start;
}

/* Copies an array into the arena, padded to whole cache lines. If `items` is NULL, it takes no room and returns
 * NULL. */
static inline void *arena_copy(struct arena *arena, const void *items, uint64_t count, uint64_t item_size)
{
	void *copy = items ? arena_take(arena, DIV_ROUND_UP(count * item_size, CACHE_LINE), CACHE_LINE) : NULL;

	return copy ? memcpy(copy, items, count * item_size) : NULL;
}

/* Fails if the arena has run out. Call it after placing the arrays, and before using any of them. */
static inline int arena_check(const struct arena *arena, const char *what, struct error *err)
{
	if (arena->used <= arena->size)
		return 0;
	return error_set(err, -EOVERFLOW,
			 "%s would take %" PRIu64 " bytes, but only %" PRIu64 " were set aside; this is a bug in moed",
			 what, arena->used, arena->size);
}
