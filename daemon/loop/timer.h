/* A timer that counts nanoseconds, where libuv's count whole milliseconds. It does not keep the loop alive. */
#pragma once

#include <uv.h>

#include "common/error.h"

struct timer {
	void (*fire)(struct timer *timer); /* NULL until it is set up */
	uint64_t due_ns;
	int fd;
	uv_poll_t poll;
};

int timer_init(struct timer *timer, uv_loop_t *loop, void (*fire)(struct timer *timer), struct error *err);

/* Also for a zeroed one. */
void timer_close(struct timer *timer);

/* Makes it fire no later than that time of now_ns(). It may fire sooner, for an earlier call: then call this again. */
void timer_fire_by(struct timer *timer, uint64_t due_ns);
void timer_stop(struct timer *timer);
