#include "daemon/loop/timer.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include "common/util.h"

static void on_readable(uv_poll_t *poll, int status, int events)
{
	struct timer *timer = container_of(poll, struct timer, poll);
	uint64_t expirations;

	if (read(timer->fd, &expirations, sizeof expirations) < 0)
		return; /* The timer was set again in this turn of the loop. */
	timer->due_ns = NEVER;
	timer->fire(timer);
}

int timer_init(struct timer *timer, uv_loop_t *loop, void (*fire)(struct timer *timer), struct error *err)
{
	timer->fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
	if (timer->fd < 0)
		return error_errno(err, "cannot make a timer");

	int r = uv_poll_init(loop, &timer->poll, timer->fd);
	if (r < 0) {
		close(timer->fd);
		return error_set(err, r, "cannot watch a timer: %s", uv_strerror(r));
	}
	timer->fire = fire;
	timer->due_ns = NEVER;
	uv_poll_start(&timer->poll, UV_READABLE, on_readable);
	uv_unref((uv_handle_t *)&timer->poll);
	return 0;
}

void timer_close(struct timer *timer)
{
	if (!timer->fire)
		return;
	uv_close((uv_handle_t *)&timer->poll, NULL);
	close(timer->fd);
}

void timer_fire_by(struct timer *timer, uint64_t due_ns)
{
	const uint64_t ns = MAX(due_ns, 1); /* A time of 0 would disarm the timer. */
	const struct itimerspec when = { .it_value = { (time_t)(ns / NS_PER_S), (long)(ns % NS_PER_S) } };

	if (due_ns >= timer->due_ns)
		return;
	timer->due_ns = due_ns;
	timerfd_settime(timer->fd, TFD_TIMER_ABSTIME, &when, NULL);
}

void timer_stop(struct timer *timer)
{
	if (timer->due_ns == NEVER)
		return;
	timer->due_ns = NEVER;
	timerfd_settime(timer->fd, 0, &(struct itimerspec){ 0 }, NULL);
}
