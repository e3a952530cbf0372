#include "daemon/server/gate.h"

#include "common/util.h"
#include "daemon/server/request.h"
#include "daemon/server/server.h"

/* The pause between polls is a fraction of how long the request has waited, within these bounds. So a stuck client's
 * events cost few calls to the driver, however many new requests come. */
#define POLL_FRACTION 16
#define POLL_MIN_NS (10 * NS_PER_US)
#define POLL_MAX_NS (20 * NS_PER_MS)

/* Returns an error if it has failed the request. */
static int check(struct gate *gate, struct request *request, uint64_t now, struct error *err)
{
	struct server *server = gate->server;
	uint32_t timeout_ms = server->config->input_timeout_ms;
	uint64_t waited = now - request->arrived_ns;

	int r = server->backend->ops->event_ready(server->backend, request->event->event, err);
	if (r == 0 && waited >= timeout_ms * NS_PER_MS)
		r = error_because(err, -ETIME, REASON_LATE_INPUT,
				  "the input was not ready: its event had not fired after %u ms", timeout_ms);

	if (r < 0) {
		request_fail(request, err);
	} else if (r > 0) {
		gate_remove(gate, request);
		dispatcher_add(&server->dispatcher, request);
	} else {
		uint64_t pause = MIN(MAX(waited / POLL_FRACTION, POLL_MIN_NS), POLL_MAX_NS);

		request->poll_ns = now + pause;
		timer_fire_by(&gate->timer, request->poll_ns);
	}
	return r;
}

static void on_timer(struct timer *timer)
{
	struct gate *gate = container_of(timer, struct gate, timer);
	uint64_t now = now_ns();
	struct error err;

	for (struct request *request = TAILQ_FIRST(&gate->requests), *next; request; request = next) {
		next = TAILQ_NEXT(request, gate_link);
		if (request->poll_ns > now)
			timer_fire_by(timer, request->poll_ns);
		else if (check(gate, request, now, &err) < 0)
			server_check_device(gate->server, &err);
		if (gate->server->stage == STAGE_ABORTING)
			return; /* that emptied the list */
	}
}

void gate_add(struct gate *gate, struct request *request)
{
	struct error err;

	request->state = REQUEST_GATED;
	TAILQ_INSERT_TAIL(&gate->requests, request, gate_link);
	if (check(gate, request, request->arrived_ns, &err) < 0)
		server_check_device(gate->server, &err);
}

void gate_remove(struct gate *gate, struct request *request)
{
	TAILQ_REMOVE(&gate->requests, request, gate_link);
}

int gate_init(struct gate *gate, struct server *server, struct error *err)
{
	gate->server = server;
	TAILQ_INIT(&gate->requests);
	return timer_init(&gate->timer, &server->loop, on_timer, err);
}

void gate_destroy(struct gate *gate)
{
	timer_close(&gate->timer);
}
