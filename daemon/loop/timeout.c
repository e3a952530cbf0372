#include "daemon/loop/timeout.h"

#define MAX_FIRED_AT_ONCE 8

static int compare(const struct timeout *a, const struct timeout *b)
{
	if (a->due_ns != b->due_ns)
		return a->due_ns < b->due_ns ? -1 : 1;
	return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

RB_GENERATE_STATIC(timeout_tree, timeout, node, compare)

void timeout_clear(struct timeout *timeout)
{
	if (timeout->queue)
		RB_REMOVE(timeout_tree, &timeout->queue->tree, timeout);
	timeout->queue = NULL;
}

void timeout_set(struct timeout *timeout, struct timeouts *queue, uint64_t due_ns)
{
	timeout_clear(timeout);
	if (due_ns == NEVER)
		return;
	timeout->queue = queue;
	timeout->due_ns = due_ns;
	RB_INSERT(timeout_tree, &queue->tree, timeout);
	timer_fire_by(&queue->timer, due_ns);
}

void timeouts_run(struct timeouts *queue, uint64_t now)
{
	struct timeout *first;

	for (int fired = 0; (first = RB_MIN(timeout_tree, &queue->tree)); fired++) {
		if (first->due_ns > now || fired == MAX_FIRED_AT_ONCE) {
			timer_fire_by(&queue->timer, first->due_ns);
			return;
		}
		timeout_clear(first);
		first->fire(first);
	}
}

static void on_timer(struct timer *timer)
{
	timeouts_run(container_of(timer, struct timeouts, timer), now_ns());
}

int timeouts_init(struct timeouts *queue, uv_loop_t *loop, struct error *err)
{
	RB_INIT(&queue->tree);
	return timer_init(&queue->timer, loop, on_timer, err);
}

void timeouts_close(struct timeouts *queue)
{
	timer_close(&queue->timer);
}
