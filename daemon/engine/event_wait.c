#include "daemon/engine/event_wait.h"

#include "daemon/engine/request.h"
#include "daemon/server.h"

/* A connection's events are polled at most once in this time on average, however many of its requests wait. */
#define POLL_SPACING_NS (10 * NS_PER_US)

static void poll_event(struct timeout *timeout)
{
	struct request *request = container_of(timeout, struct request, event_poll);
	struct connection *connection = request->connection;
	struct server *server = connection->server;
	uint32_t timeout_ms = server->config->input_timeout_ms;
	uint64_t now = now_ns(), waited = now - request->arrived_ns;
	struct error err;

	int r = server->backend->ops->event_ready(server->backend, request->event->event, &err);
	if (r == 0 && waited >= timeout_ms * NS_PER_MS)
		r = error_because(&err, -ETIME, REASON_LATE_INPUT,
				  "the input was not ready: its event had not fired after %u ms", timeout_ms);

	if (r < 0) {
		request_fail(request, &err);
		server_check_device(server, &err);
	} else if (r > 0) {
		event_wait_end(request);
		dispatcher_add(&server->dispatcher, request);
	} else {
		timeout_set(timeout, &server->timeouts,
			    now + MAX(poll_pause_ns(waited), connection->event_waits * POLL_SPACING_NS));
	}
}

void event_wait_begin(struct request *request)
{
	request->state = REQUEST_AWAITING_EVENT;
	request->connection->event_waits++;
	request->event_poll.fire = poll_event;
	poll_event(&request->event_poll);
}

void event_wait_end(struct request *request)
{
	request->connection->event_waits--;
	timeout_clear(&request->event_poll);
}
