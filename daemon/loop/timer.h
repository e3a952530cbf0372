/* This timer counts nanoseconds, whereas libuv's count whole milliseconds. It does not keep the loop alive. */
#pragma once

#include <uv.h>

#include "common/error.h"

struct timer {
	void (*fire)(struct timer *timer); /* The callback; NULL until timer_init() has succeeded. */
	uint64_t due_ns;
	int fd;
	uv_poll_t poll;
};

int timer_init(struct timer *timer, uv_loop_t *loop, void (*fire)(struct timer *timer), struct error *err);

/* A zeroed timer may be closed too. */
void timer_close(struct timer *timer);

/* Makes the timer fire no later than `due_ns`, a time of now_ns(). The timer keeps only its earliest time, so if it
 * fires sooner, call this again. */
void timer_fire_by(struct timer *timer, uint64_t due_ns);
void timer_stop(struct timer *timer);
