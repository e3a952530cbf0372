/* A window is the recent past, as a ring of slices. It keeps the time, and its owner keeps what happened in each. */
#pragma once

#include <stdbool.h>

#include "common/util.h"

#define WINDOW_SLICES 5

struct window {
	uint64_t slice_ns;
	uint64_t ticks[WINDOW_SLICES]; /* when each slice began, in units of slice_ns */
};

static inline struct window window_of(uint64_t span_ns)
{
	return (struct window){ span_ns / WINDOW_SLICES };
}

/* Returns the present slice. If *ret_stale, it still holds what has left the window, and the owner must empty it. */
static inline size_t window_enter(struct window *window, uint64_t now, bool *ret_stale)
{
	uint64_t tick = now / window->slice_ns;
	size_t slice = tick % WINDOW_SLICES;

	*ret_stale = window->ticks[slice] != tick;
	window->ticks[slice] = tick;
	return slice;
}

static inline bool window_covers(const struct window *window, size_t slice, uint64_t now)
{
	return now / window->slice_ns - window->ticks[slice] < WINDOW_SLICES;
}

/* Returns how far back the window reaches: its full length, less what the present slice has yet to run. */
static inline uint64_t window_length_ns(const struct window *window, uint64_t now)
{
	return (WINDOW_SLICES - 1) * window->slice_ns + now % window->slice_ns;
}

enum period {
	PERIOD_ALL,
	PERIOD_RECENT,
};
