#include "daemon/engine/event_wait.h"

#include "daemon/engine/dispatcher.h"

/* A client's events are polled at most once in this time on average, however many of its requests wait. */
#define POLL_SPACING_NS (10 * NS_PER_US)

static void poll_event(struct timeout *timeout)
{
	struct request *request = container_of(timeout, struct request, event_poll);
	struct requester *requester = request->requester;
	struct event_waiter *waiter = request->event_waiter;
	uint32_t timeout_ms = waiter->config->input_timeout_ms;
	uint64_t now = now_ns(), waited = now - request->arrived_ns;
	struct error err;

	int r = waiter->device->ops->event_ready(waiter->device, request->event->event, &err);
	if (r == 0 && waited >= timeout_ms * NS_PER_MS)
		r = error_because(&err, -ETIME, REASON_LATE_INPUT,
				  "the input was not ready: its event had not fired after %u ms", timeout_ms);

	if (r < 0) {
		request_finish(request, &err);
		watchdog_check_error(waiter->watchdog, &err);
	} else if (r > 0) {
		requester->event_waits--;
		dispatcher_add(request->dispatcher, request);
	} else {
		timeout_set(timeout, &waiter->polls,
			    now + MAX(poll_pause_ns(waited), requester->event_waits * POLL_SPACING_NS));
	}
}

void event_wait_begin(struct event_waiter *waiter, struct request *request)
{
	request->state = REQUEST_AWAITING_EVENT;
	request->requester->event_waits++;
	request->event_waiter = waiter;
	request->event_poll.fire = poll_event;
	poll_event(&request->event_poll);
}
